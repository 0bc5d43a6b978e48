function gpu = shared ()
  % Return the same rawcuda.Gpu on every call, so that separately written functions can pass
  % handles and addresses to each other. The object survives `clear all`.
  persistent instance;
  if (isempty (instance))
    instance = rawcuda.Gpu ();
    mlock ();
  end
  gpu = instance;
end
