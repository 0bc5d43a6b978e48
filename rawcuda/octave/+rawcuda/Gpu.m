classdef Gpu < handle
  % A GPU context. It runs in a separate process, so a kernel that faults cannot crash Octave.
  %
  %   gpu = rawcuda.Gpu ();                 % or rawcuda.shared ()
  %   module = gpu.load ("vector.ptx");
  %   x = gpu.upload (single (1:1000));
  %   gpu.launch (module, "scale", {x, 2, 1000}, "elements", 1000);
  %   y = gpu.download (x);
  %
  % A buffer is a struct with the fields buffer (its handle), address, shape, dtype and strides. It
  % stays on the device until it is freed. Options are given as pairs of a name and a value.
  % The constructor's options are "driver", "device", "debug" and "python".

  properties (SetAccess = private)
    device  % This is the device's name.
  end

  properties (Dependent, SetAccess = private)
    handles  % These are the handles of the buffers and modules that have not been freed.
  end

  properties (Access = private)
    command
    server
    next_handle = 1;
    is_live = false (1, 0);  % This is indexed by handle, so that no call has to search.
  end

  methods
    function self = Gpu (varargin)
      options = struct ("python", getenv ("RAWCUDA_PYTHON"), "driver", "", "device", 0, "debug", false);
      for pair = pairs (varargin)
        if (! isfield (options, pair{1}))
          error ("rawcuda:ArgumentError", "rawcuda: Gpu has no option '%s'", pair{1});
        end
        options.(pair{1}) = pair{2};
      end
      self.command = {"rawcuda"};
      if (! isempty (options.python))
        self.command = {options.python, "-m", "rawcuda"};
      end
      self.command(end + (1:3)) = {"serve", "--device", sprintf("%d", options.device)};
      if (! isempty (options.driver))
        self.command(end + (1:2)) = {"--driver", options.driver};
      end
      if (options.debug)
        self.command{end + 1} = "--debug";
      end
      self.restart ();
    end

    function handles = get.handles (self)
      handles = find (self.is_live);
      if (isempty (handles))
        handles = [];
      end
    end

    function restart (self)
      % Replace the server with a new one, which is the only way to stop a kernel that never ends.
      % All buffers and modules are lost, but kept entries stay.
      self.close ();
      self.server = rawcuda.Server (self.command);
      reply = self.server.ask ("hello", sprintf ('"version":1,"first_handle":%d', self.next_handle));
      if (isempty (reply))
        self.close ();
        error ("rawcuda:DriverError", ["rawcuda: `%s` did not start; put rawcuda on the PATH, or set " ...
               "RAWCUDA_PYTHON to the Python that has it"], strjoin (self.command));
      elseif (isfield (reply, "error"))
        self.close ();
        raise (reply.error, "");
      end
      self.device = reply.result.device;
    end

    function close (self)
      % End the server, which frees all buffers and modules.
      if (! isempty (self.server))
        self.server.stop ();
      end
      self.server = [];
      self.is_live = false (1, 0);
    end

    function delete (self)
      self.close ();
    end

    function module = load (self, path)
      % Load a PTX, cubin, fatbin or .cu file, and return the handle of the module.
      module = self.call ("load", ['"path":' jsonencode(make_absolute_filename (tilde_expand (path)))]).module;
      self.register_handle (module);
    end

    function buffer = upload (self, array, varargin)
      % Copy an array into a new buffer. The buffer is column-major, unless the option "device_order"
      % is "C". If "pitched" is true, its rows or columns are padded to the alignment of the device.
      for reserved = {"order", "shape", "dtype"}
        % The server would take these to describe the bytes on the pipe, and would misread the array.
        if (any (strcmp (varargin(1:2:end), reserved{1})))
          error ("rawcuda:ArgumentError", ...
                 "rawcuda: upload has no option '%s'; it takes 'device_order' and 'pitched'", reserved{1});
        end
      end
      [description, data] = describe (array);
      buffer = self.register_buffer (self.call ("upload", [description options_json(varargin)], data));
    end

    function buffer = zeros (self, shape, type, varargin)
      % Allocate a buffer of zeros. `type` is a class, such as "single", or a NumPy dtype, such as
      % "complex64". The options are "order" and "pitched".
      params = ['"shape":' list_json(shape) ',"dtype":' jsonencode(dtype_of (type)) ',"order":"F"'];
      buffer = self.register_buffer (self.call ("alloc", [params options_json(varargin)]));
    end

    function write (self, buffer, array)
      % Copy an array into an existing buffer of the same shape and class.
      [description, data] = describe (array);
      self.call ("write", [description ',"buffer":' handle_json(buffer)], data);
    end

    function array = download (self, buffer)
      % Return the content of a buffer as an array, once all queued work has finished.
      [result, data] = self.call ("download", ['"order":"F","buffer":' handle_json(buffer)]);
      array = array_of (result, data);
    end

    function buffer = lookup (self, address)
      % Return the buffer that contains a device address.
      buffer = self.register_buffer (self.call ("lookup", ['"address":' encode(address)]));
    end

    function free (self, thing)
      % Free a buffer or unload a module.
      self.call ("free", ['"handle":' handle_json(thing)]);
      self.is_live(str2double (handle_json (thing))) = false;
    end

    function set_global (self, module, name, value, varargin)
      % Write a global variable of a module. With the option "offset", in bytes, write a part of it.
      params = [global_json(module, name) options_json(varargin)];
      if (isscalar (value))
        self.call ("set_global", [params ',"value":' encode(value)]);
      else
        [~, data] = describe (value);
        self.call ("set_global", params, data);
      end
    end

    function value = get_global (self, module, name, type)
      % Read a global variable as a column of its PTX type, or of `type` if that is given.
      params = global_json (module, name);
      if (nargin > 3)
        params = [params ',"dtype":' jsonencode(dtype_of (type))];
      end
      [result, data] = self.call ("get_global", params);
      result.shape = prod (result.shape);
      value = array_of (result, data);
    end

    function point_to (self, module, name, buffer, varargin)
      % Store a buffer's address in a global pointer. For [], store a null pointer.
      self.call ("point_to", [global_json(module, name) ',"buffer":' handle_json(buffer) options_json(varargin)]);
    end

    function launch (self, module, kernel, args, varargin)
      % Launch a kernel and wait for it, unless the option "wait" is false. `args` is a cell array of
      % buffers, numbers, and [] for a null pointer. The other options are "grid", "block", "elements",
      % "shared_bytes" and "timeout".
      if (! iscell (args))
        error ("rawcuda:ArgumentError", "rawcuda: a kernel's arguments go in a cell, such as {x, 2, n}");
      end
      self.call ("launch", ['"module":' handle_json(module) ',"kernel":' jsonencode(kernel) ...
                            ',"args":[' encode_all(args)(1:end - 1) "]" options_json(varargin)]);
    end

    function synchronize (self, varargin)
      % Wait for all queued work, or for at most the option "timeout", in seconds.
      self.call ("synchronize", options_json (varargin)(2:end));
    end

    function keep_put (self, name, value, varargin)
      % Store a copy of a buffer or an array in the keeper, where any later process can get it. If the
      % name is in use, this is an error unless the option "replace" is true.
      if (! isstruct (value))
        value = self.upload (value);
        cleanup = onCleanup (@() self.free (value));
      end
      self.call ("keep_put", ['"name":' jsonencode(name) ',"buffer":' handle_json(value) options_json(varargin)]);
    end

    function buffer = keep_get (self, name, varargin)
      % Return a kept entry as a buffer, which cannot be written if the option "read_only" is true.
      % For a model, the option "tensor" names one of its tensors.
      buffer = self.register_buffer (self.call ("keep_get", ['"name":' jsonencode(name) options_json(varargin)]));
    end

    function names = keep_tensors (self, name)
      % Return the names of a kept model's tensors, as a column cell array.
      names = [cell(0, 1); self.call("keep_tensors", ['"name":' jsonencode(name)])];
    end

    function keep_drop (self, name)
      % Remove an entry from the keeper.
      self.call ("keep_drop", ['"name":' jsonencode(name)]);
    end

    function names = keep_names (self)
      % Return the names of the kept entries, as a column cell array.
      names = [cell(0, 1); self.call("keep_names", "")];
    end
  end

  methods (Access = private)
    function [result, data] = call (self, varargin)
      % Send a request and return its result, or raise its error. After a fatal error, restart first.
      if (isempty (self.server))
        error ("rawcuda:ClosedError", "rawcuda: this Gpu was closed; call restart to open it again");
      end
      [reply, data] = self.server.ask (varargin{:});
      if (isempty (reply))
        reply.error = struct ("message", "the server ended, or was interrupted in the middle of a message", ...
                              "data", struct ("type", "ServerError", "fatal", true));
      elseif (isfield (reply, "result"))
        result = reply.result;
        return;
      end
      addendum = "";
      if (reply.error.data.fatal)
        addendum = sprintf (".\nA new server has started. These handles are gone: %s. Kept entries are still there", ...
                             mat2str (reshape (self.handles, 1, [])));
        self.restart ();
      end
      raise (reply.error, addendum);
    end

    function buffer = register_buffer (self, buffer)
      % Record the handle in a reply that describes a buffer, and turn its lists into row vectors.
      buffer.shape = buffer.shape(:)';
      buffer.strides = buffer.strides(:)';
      self.register_handle (buffer.buffer);
    end

    function register_handle (self, handle)
      if (handle >= self.next_handle)
        if (handle > numel (self.is_live))
          self.is_live(2 * handle) = false;
        end
        self.is_live(handle) = true;
        self.next_handle = handle + 1;
      end
    end
  end
end

function raise (problem, addendum)
  error (["rawcuda:" problem.data.type], "rawcuda: %s%s", problem.message, addendum);
end

function columns = pairs (options)
  % Return the options as columns of a name and a value, for a loop to go over.
  if (mod (numel (options), 2) || ! iscellstr (options(1:2:end)))
    error ("rawcuda:ArgumentError", "rawcuda: options are pairs of a name and a value");
  end
  columns = reshape (options, 2, []);
  if (isempty (options))
    columns = {};
  end
end

function text = options_json (options)
  % Return the options as members of a JSON object, each with a comma before it.
  text = "";
  if (! isempty (options) && ! mod (numel (options), 2) && iscellstr (options(1:2:end)) ...
      && all (are_real_doubles (options(2:2:end))) && all (isfinite ([options{2:2:end}])))
    text = sprintf (',"%s":%.17g', options{:});
    return;
  end
  for pair = pairs (options)
    value = pair{2};
    if (strcmp (pair{1}, "timeout") && isequal (value, Inf))
      value = "null";
    elseif (isnumeric (value) && ! (isreal (value) && all (isfinite (value(:)))))
      error ("rawcuda:ArgumentError", "rawcuda: option '%s' takes finite real numbers, got %s", ...
             pair{1}, mat2str (value));
    elseif (isnumeric (value) && isscalar (value))
      value = sprintf ("%.17g", value);
    else
      value = jsonencode (value);
    end
    text = [text "," jsonencode(pair{1}) ":" value];
  end
end

function text = global_json (module, name)
  text = ['"module":' handle_json(module) ',"name":' jsonencode(name)];
end

function text = handle_json (thing)
  if (isstruct (thing))
    thing = thing.buffer;
  end
  if (isempty (thing))
    text = "null";
  elseif (isnumeric (thing) && isscalar (thing))
    text = sprintf ("%.17g", thing);
  else
    error ("rawcuda:ArgumentError", "rawcuda: expected a buffer, a module or a handle; upload an array first");
  end
end

function text = list_json (lengths)
  text = sprintf ("%.17g,", lengths);
  text = ["[" text(1:end - 1) "]"];
end

function answers = are_real_doubles (values)
  answers = cellfun ("isclass", values, "double") & cellfun ("numel", values) == 1 & cellfun ("isreal", values);
end

function text = encode_all (args)
  % Return kernel arguments as JSON, each with a comma after it. Function calls are slow in Octave, so
  % if all are buffers or finite doubles, a single sprintf formats them.
  are_buffers = cellfun ("isclass", args, "struct");
  numbers = [args{are_real_doubles(args)}];
  if (! isempty (args) && numel (numbers) + nnz (are_buffers) == numel (args) ...
      && all (isfinite (numbers) & 1 ./ numbers != -Inf))
    values(! are_buffers) = numbers;
    if (any (are_buffers))
      values(are_buffers) = [[args{are_buffers}].buffer];
    end
    text = sprintf ([{"%.17g,", '{"buffer":%d},'}{are_buffers + 1}], values);
  else
    text = ["" cellfun(@(value) [encode(value) ","], args, "UniformOutput", false){:}];
  end
end

function text = encode (value)
  % Return one value as JSON. A finite double is sent as a number, which the server converts to the
  % type that the kernel declares. Other numbers are sent as bytes with a dtype, so none is rounded.
  if (isstruct (value))
    text = sprintf ('{"buffer":%d}', value.buffer);
  elseif (isempty (value))
    text = "null";
  elseif (isa (value, "double") && isscalar (value) && isreal (value) && isfinite (value) ...
          && (value || ! signbit (value)))
    text = sprintf ("%.17g", value);
  elseif (numel (value) > 4096)
    error ("rawcuda:ArgumentError", "rawcuda: an array cannot be a kernel argument; upload it, and pass the buffer");
  else
    [~, data, dtype] = describe (value);
    text = sprintf ('{"dtype":"%s","hex":"%s"}', dtype, sprintf ("%02x", typecast (data(:), "uint8")));
  end
end

function [description, data, dtype] = describe (array)
  % Return the JSON members that describe an array, and a real array with the bytes for the device.
  if (! (isnumeric (array) || islogical (array)) || issparse (array))
    error ("rawcuda:ArgumentError", "rawcuda: only a full numeric or logical array can go to a device, not %s", ...
           ifelse (issparse (array), "a sparse one", ["a " class(array)]));
  end
  dtype = dtype_of (class (array));
  data = full (array);  % Octave stores ranges and diagonal matrices in a compact form.
  if (islogical (array))
    data = uint8 (array);
  elseif (iscomplex (array))
    dtype = ifelse (isa (array, "single"), "complex64", "complex128");
    data = [real(array(:)).'; imag(array(:)).'];
  end
  description = ['"shape":' list_json(size (array)) ',"dtype":"' dtype '","order":"F"'];
end

function dtype = dtype_of (type)
  names = struct ("double", "float64", "single", "float32", "logical", "bool");
  dtype = type;
  if (isfield (names, type))
    dtype = names.(type);
  end
end

function array = array_of (result, data)
  % Give downloaded data the shape and the class that the reply describes.
  shape = [result.shape(:)' 1 1];
  if (strncmp (result.dtype, "complex", 7))
    array = complex (reshape (data(1:2:end), shape), reshape (data(2:2:end), shape));
  elseif (strcmp (result.dtype, "bool"))
    array = reshape (data != 0, shape);
  elseif (isa (data, "uint8") && ! strcmp (result.dtype, "uint8"))
    error ("rawcuda:ArgumentError", "rawcuda: Octave has no class for %s", result.dtype);
  else
    array = reshape (data, shape);
  end
end
