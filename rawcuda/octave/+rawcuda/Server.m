classdef Server < handle
  % One `rawcuda serve` process and the pipes to it. Only rawcuda.Gpu uses this class.

  properties (SetAccess = private)
    pid = -1;
  end

  properties (Access = private)
    requests
    replies
    last_id = 0;
    is_mid_message = false;  % If Ctrl-C leaves this true, the pipes cannot be used again.
  end

  methods
    function self = Server (words)
      [self.requests, self.replies, self.pid] = popen2 (words{1}, words(2:end), true);
    end

    function [reply, data] = ask (self, method, params, data)
      % Send a request and return its reply. `params` is a JSON object without its braces. The reply is
      % empty if the server has ended, or if an earlier message was interrupted halfway.
      reply = [];
      if (self.is_mid_message)
        data = [];
        return;
      end
      self.last_id += 1;
      self.is_mid_message = true;
      if (nargin > 3)
        fprintf (self.requests, "#%d\n", sizeof (data));
      end
      fprintf (self.requests, '{"jsonrpc":"2.0","id":%d,"method":"%s","params":{%s}}\n', ...
               self.last_id, method, params);
      if (nargin > 3)
        write_data (self.requests, data);
      end
      fflush (self.requests);
      self.is_mid_message = false;

      % Replies to earlier requests that Ctrl-C abandoned come first, and are skipped.
      while (isempty (reply) || (! isempty (reply.id) && reply.id != self.last_id))
        line = read_line (self.replies);
        if (isempty (line))
          [reply, data] = deal ([]);
          return;
        elseif (line(1) == "#")
          self.is_mid_message = true;
          reply = jsondecode (read_line (self.replies));
          data = read_data (self.replies, str2double (line(2:end)), reply.result.dtype);
          self.is_mid_message = false;
        else
          reply = jsondecode (line);
          data = [];
        end
      end
    end

    function stop (self)
      if (self.pid > 0)
        fclose (self.requests);
        fclose (self.replies);  % The server exits when this closes, even during a kernel.
        waitpid (self.pid);
        self.pid = -1;
      end
    end
  end
end

function line = read_line (file)
  % Return the next line, or "" at the end of the file. fgetl would read past the end of the line, and
  % so would block until the next reply.
  line = fscanf (file, "%[^\n]", "C");
  if (isempty (fread (file, 1)))
    line = "";
  end
end

function count = piece_length ()
  % fread and fwrite copy their data. With pieces of this many elements, the copies stay in the CPU cache.
  count = 2 ^ 17;
end

function write_data (file, data)
  for first = 1:piece_length ():numel (data)
    fwrite (file, data(first:min (end, first + piece_length () - 1)), class (data));
  end
end

function data = read_data (file, nbytes, dtype)
  % Read a column whose class matches the dtype, or its real part. If Octave has no such class, read bytes.
  classes = struct ("float64", "double", "complex128", "double", "float32", "single", "complex64", "single");
  type = "uint8";
  if (isfield (classes, dtype))
    type = classes.(dtype);
  elseif (regexp (dtype, '^u?int(8|16|32|64)$'))
    type = dtype;
  end
  data = zeros (nbytes / sizeof (zeros (1, type)), 1, type);
  for first = 1:piece_length ():numel (data)
    last = min (numel (data), first + piece_length () - 1);
    data(first:last) = fread (file, last - first + 1, ["*" type]);
  end
end
