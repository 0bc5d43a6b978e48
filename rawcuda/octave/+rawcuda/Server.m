classdef Server < handle
  % One `rawcuda serve` process, and the framing of messages to it. For rawcuda.Gpu's use.

  properties (SetAccess = private)
    pid = -1;
  end

  properties (Access = private)
    requests
    replies
    last_id = 0;
    is_torn = false;  % Ctrl-C came in the middle of a message
  end

  methods
    function self = Server (words)
      [self.requests, self.replies, self.pid] = popen2 (words{1}, words(2:end), true);
    end

    function [reply, data] = ask (self, method, params, data)
      % `params` is the text inside a JSON object. The reply is empty if the server is of no more use.
      reply = [];
      if (self.is_torn)
        data = [];
        return;
      end
      self.last_id += 1;
      self.is_torn = true;
      if (nargin > 3)
        fprintf (self.requests, "#%d\n", sizeof (data));
      end
      fprintf (self.requests, '{"jsonrpc":"2.0","id":%d,"method":"%s","params":{%s}}\n', ...
               self.last_id, method, params);
      if (nargin > 3)
        write_data (self.requests, data);
      end
      fflush (self.requests);
      self.is_torn = false;

      % Replies to requests that Ctrl-C gave up on come first.
      while (isempty (reply) || (! isempty (reply.id) && reply.id != self.last_id))
        line = read_line (self.replies);
        if (isempty (line))
          [reply, data] = deal ([]);
          return;
        elseif (line(1) == "#")
          self.is_torn = true;
          reply = jsondecode (read_line (self.replies));
          data = read_data (self.replies, str2double (line(2:end)), reply.result.dtype);
          self.is_torn = false;
        else
          reply = jsondecode (line);
          data = [];
        end
      end
    end

    function stop (self)
      if (self.pid > 0)
        fclose (self.requests);
        fclose (self.replies);  % which ends it, even during a kernel
        waitpid (self.pid);
        self.pid = -1;
      end
    end
  end
end

function line = read_line (file)
  % fgetl would look past the end of the line, and so wait for the next reply.
  line = fscanf (file, "%[^\n]", "C");
  if (isempty (fread (file, 1)))
    line = "";
  end
end

function count = piece_length ()
  % fread and fwrite copy what they are given. In pieces, those copies stay in the cache.
  count = 2 ^ 17;
end

function write_data (file, data)
  for first = 1:piece_length ():numel (data)
    fwrite (file, data(first:min (end, first + piece_length () - 1)), class (data));
  end
end

function data = read_data (file, nbytes, dtype)
  % A column of the class of the dtype's real numbers, or of bytes if Octave has none.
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
