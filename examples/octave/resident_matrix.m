% A resident matrix: one factor stays on the device, and each turn sends the other for one number.
% Run it with: octave-cli -p "$(rawcuda path octave)" resident_matrix.m
n = 512;
rand ("seed", 1);
gpu = rawcuda.shared ();
kernels = gpu.load (fullfile (fileparts (mfilename ("fullpath")), "..", "..", "ptx", "matrix.ptx"));

% The kernels index by rows. In the keeper, the fixed matrix outlasts this Octave too.
host_fixed = rand (n, "single");
gpu.keep_put ("example: from Octave", gpu.upload (host_fixed, "device_order", "C"), "replace", true);
fixed = gpu.keep_get ("example: from Octave", "read_only", true);
[other, product] = deal (gpu.zeros ([n n], "single", "order", "C"), gpu.zeros ([n n], "single", "order", "C"));
total = gpu.zeros (1, "single");

for turn = 1:2
  matrix = rand (n, "single");
  gpu.write (other, matrix);
  gpu.write (total, single (0));
  gpu.launch (kernels, "multiply", {product, fixed, other, n}, "grid", [n n] / 16, "block", [16 16]);
  gpu.launch (kernels, "sum", {total, product, n * n}, "elements", n * n, "block", 256);
  assert (gpu.download (total), single (sum (sum (double (host_fixed) * double (matrix)))), -1e-4);
  printf ("the product sums to %.4g\n", gpu.download (total));
end
assert (gpu.download (product), host_fixed * matrix, -1e-4);
gpu.keep_drop ("example: from Octave");
