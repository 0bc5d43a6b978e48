classdef Gpu < handle
  % A GPU context in a process of its own, so that a bad kernel cannot take the workspace with it.
  %
  %   gpu = rawcuda.Gpu ();                 % or rawcuda.shared ()
  %   module = gpu.load ("vector.ptx");
  %   x = gpu.upload (single (1:1000));
  %   gpu.launch (module, "scale", {x, 2, 1000}, "elements", 1000);
  %   y = gpu.download (x);
  %
  % A buffer is a struct with the fields buffer (its handle), address, shape, dtype and strides. It
  % stays on the device until it is freed. Options are pairs of a name and a value.
  % Gpu itself takes "driver", "device", "debug" and "python".

  properties (SetAccess = private)
    device  % its name
  end

  properties (Dependent, SetAccess = private)
    handles  % The handles of the buffers and modules that have not been freed.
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
      % Start a new server, as after a kernel that never ends. All handles go; kept entries stay.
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
      % A module's handle, from a PTX, cubin, fatbin or .cu file.
      module = self.call ("load", ['"path":' jsonencode(make_absolute_filename (tilde_expand (path)))]).module;
      self.remember (module);
    end

    function buffer = upload (self, array, varargin)
      % It lands in column-major order, unless "device_order" is "C". "pitched" pads it.
      for reserved = {"order", "shape", "dtype"}
        % The server would take these to describe the bytes on the pipe, and would misread the array.
        if (any (strcmp (varargin(1:2:end), reserved{1})))
          error ("rawcuda:ArgumentError", ...
                 "rawcuda: upload has no option '%s'; it takes 'device_order' and 'pitched'", reserved{1});
        end
      end
      [description, data] = describe (array);
      buffer = self.adopt (self.call ("upload", [description named(varargin)], data));
    end

    function buffer = zeros (self, shape, type, varargin)
      % `type` is a class, such as "single", or a NumPy dtype, such as "complex64".
      params = ['"shape":' list(shape) ',"dtype":' jsonencode(dtype_of (type)) ',"order":"F"'];
      buffer = self.adopt (self.call ("alloc", [params named(varargin)]));
    end

    function write (self, buffer, array)
      [description, data] = describe (array);
      self.call ("write", [description ',"buffer":' handle_of(buffer)], data);
    end

    function array = download (self, buffer)
      [result, data] = self.call ("download", ['"order":"F","buffer":' handle_of(buffer)]);
      array = array_of (result, data);
    end

    function buffer = lookup (self, address)
      % The buffer that contains an address.
      buffer = self.adopt (self.call ("lookup", ['"address":' encode(address)]));
    end

    function free (self, thing)
      % A buffer or a module.
      self.call ("free", ['"handle":' handle_of(thing)]);
      self.is_live(str2double (handle_of (thing))) = false;
    end

    function set_global (self, module, name, value, varargin)
      params = [place(module, name) named(varargin)];
      if (isscalar (value))
        self.call ("set_global", [params ',"value":' encode(value)]);
      else
        [~, data] = describe (value);
        self.call ("set_global", params, data);
      end
    end

    function value = get_global (self, module, name, type)
      % As its PTX type, or as a column of `type`.
      params = place (module, name);
      if (nargin > 3)
        params = [params ',"dtype":' jsonencode(dtype_of (type))];
      end
      [result, data] = self.call ("get_global", params);
      result.shape = prod (result.shape);
      value = array_of (result, data);
    end

    function point_to (self, module, name, buffer, varargin)
      % Store a buffer's address in a global, or null for [].
      self.call ("point_to", [place(module, name) ',"buffer":' handle_of(buffer) named(varargin)]);
    end

    function launch (self, module, kernel, args, varargin)
      % `args` is a cell of buffers, numbers, and [] for null. The options are "grid", "block",
      % "elements", "shared_bytes", "timeout", and "wait", which is true by default.
      if (! iscell (args))
        error ("rawcuda:ArgumentError", "rawcuda: a kernel's arguments go in a cell, such as {x, 2, n}");
      end
      self.call ("launch", ['"module":' handle_of(module) ',"kernel":' jsonencode(kernel) ...
                            ',"args":[' encode_all(args)(1:end - 1) "]" named(varargin)]);
    end

    function synchronize (self, varargin)
      self.call ("synchronize", named (varargin)(2:end));
    end

    function keep_put (self, name, value, varargin)
      % Keep a copy of a buffer or an array, for any later process. "replace" may be true.
      if (! isstruct (value))
        value = self.upload (value);
        cleanup = onCleanup (@() self.free (value));
      end
      self.call ("keep_put", ['"name":' jsonencode(name) ',"buffer":' handle_of(value) named(varargin)]);
    end

    function buffer = keep_get (self, name, varargin)
      % "read_only" may be true.
      buffer = self.adopt (self.call ("keep_get", ['"name":' jsonencode(name) named(varargin)]));
    end

    function keep_drop (self, name)
      self.call ("keep_drop", ['"name":' jsonencode(name)]);
    end

    function names = keep_names (self)
      names = [cell(0, 1); self.call("keep_names", "")];
    end
  end

  methods (Access = private)
    function [result, data] = call (self, varargin)
      if (isempty (self.server))
        error ("rawcuda:ClosedError", "rawcuda: this Gpu was closed; restart opens it again");
      end
      [reply, data] = self.server.ask (varargin{:});
      if (isempty (reply))
        reply.error = struct ("message", "the server ended, or was interrupted in the middle of a message", ...
                              "data", struct ("type", "ServerError", "fatal", true));
      elseif (isfield (reply, "result"))
        result = reply.result;
        return;
      end
      aftermath = "";
      if (reply.error.data.fatal)
        aftermath = sprintf (".\nA new server has started. These handles are gone: %s. Kept entries are still there", ...
                             mat2str (reshape (self.handles, 1, [])));
        self.restart ();
      end
      raise (reply.error, aftermath);
    end

    function buffer = adopt (self, buffer)
      buffer.shape = buffer.shape(:)';
      buffer.strides = buffer.strides(:)';
      self.remember (buffer.buffer);
    end

    function remember (self, handle)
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

function raise (problem, aftermath)
  error (["rawcuda:" problem.data.type], "rawcuda: %s%s", problem.message, aftermath);
end

function columns = pairs (options)
  if (mod (numel (options), 2) || ! iscellstr (options(1:2:end)))
    error ("rawcuda:ArgumentError", "rawcuda: options are pairs of a name and a value");
  end
  columns = reshape (options, 2, []);
  if (isempty (options))
    columns = {};
  end
end

function text = named (options)
  % As further members of a JSON object.
  text = "";
  if (! isempty (options) && ! mod (numel (options), 2) && iscellstr (options(1:2:end)) ...
      && all (are_plain (options(2:2:end))) && all (isfinite ([options{2:2:end}])))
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

function text = place (module, name)
  text = ['"module":' handle_of(module) ',"name":' jsonencode(name)];
end

function text = handle_of (thing)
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

function text = list (lengths)
  text = sprintf ("%.17g,", lengths);
  text = ["[" text(1:end - 1) "]"];
end

function answers = are_plain (values)
  answers = cellfun ("isclass", values, "double") & cellfun ("numel", values) == 1 & cellfun ("isreal", values);
end

function text = encode_all (args)
  % Each with a comma after it. The usual ones take a single sprintf, since Octave is slow to make calls.
  are_buffers = cellfun ("isclass", args, "struct");
  numbers = [args{are_plain(args)}];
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
  % A plain double has no type of its own, and converts to what the kernel declares.
  if (isstruct (value))
    text = sprintf ('{"buffer":%d}', value.buffer);
  elseif (isempty (value))
    text = "null";
  elseif (isa (value, "double") && isscalar (value) && isreal (value) && isfinite (value) ...
          && (value || ! signbit (value)))
    text = sprintf ("%.17g", value);
  elseif (numel (value) > 4096)
    error ("rawcuda:ArgumentError", "rawcuda: an array is no argument; upload it, and pass the buffer");
  else
    [~, data, dtype] = describe (value);
    text = sprintf ('{"dtype":"%s","hex":"%s"}', dtype, sprintf ("%02x", typecast (data(:), "uint8")));
  end
end

function [description, data, dtype] = describe (array)
  % `data` is real, and has the bytes that the device should get.
  if (! (isnumeric (array) || islogical (array)) || issparse (array))
    error ("rawcuda:ArgumentError", "rawcuda: only a full numeric or logical array can go to a device, not %s", ...
           ifelse (issparse (array), "a sparse one", ["a " class(array)]));
  end
  dtype = dtype_of (class (array));
  data = full (array);  % a range or a diagonal matrix is not stored whole
  if (islogical (array))
    data = uint8 (array);
  elseif (iscomplex (array))
    dtype = ifelse (isa (array, "single"), "complex64", "complex128");
    data = [real(array(:)).'; imag(array(:)).'];
  end
  description = ['"shape":' list(size (array)) ',"dtype":"' dtype '","order":"F"'];
end

function dtype = dtype_of (type)
  names = struct ("double", "float64", "single", "float32", "logical", "bool");
  dtype = type;
  if (isfield (names, type))
    dtype = names.(type);
  end
end

function array = array_of (result, data)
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
