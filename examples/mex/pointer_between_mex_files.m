% Two MEX functions work on one kept matrix, and hand device pointers to each other.
% The matrix keeps its address, so a pointer is still good after `clear mex`. Build and run it with:
%
%   for name in scale_column read_column; do
%     mkoctfile --mex -I"$(rawcuda path include)" -I/usr/local/cuda/include $name.c -lcuda
%   done
%   octave-cli -p "$(rawcuda path octave)" pointer_between_mex_files.m
name = "example: for MEX files";
expected = single (reshape (1:3000, 1000, 3));
gpu = rawcuda.Gpu ();
gpu.keep_put (name, expected, "replace", true);

% Each MEX file attaches the matrix at its first call, and both then stay attached.
for call = 1:100
  column = mod (call, 3) + 1;
  pointer = scale_column (name, column, -1.25);
  expected(:, column) *= -1.25;
  assert (read_column (name, pointer), expected(:, column));
end

% One of them can be unloaded while the other goes on.
clear scale_column
assert (read_column (name, pointer), expected(:, column));

% With both unloaded, this process has nothing of the matrix but a number.
clear mex                       % This is how MATLAB unloads MEX files.
clear scale_column read_column  % Octave does so only by name, or with all other functions.
assert (read_column (name, pointer), expected(:, column));
assert (scale_column (name, column, 1), pointer);

assert (gpu.download (gpu.keep_get (name)), expected);
gpu.keep_drop (name);
printf ("two MEX files shared one matrix for %d calls each, and its pointers survived clear mex\n", call);
