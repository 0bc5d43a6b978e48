function gpu = shared ()
  % The same rawcuda.Gpu on every call, so that separately written functions can pass
  % handles and addresses to each other. It survives `clear all`.
  persistent the_one;
  if (isempty (the_one))
    the_one = rawcuda.Gpu ();
    mlock ();
  end
  gpu = the_one;
end
