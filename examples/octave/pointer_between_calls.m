% A pointer that survives between calls: one function returns only an address, and another carries on.
% Run it with: octave-cli -p "$(rawcuda path octave)" pointer_between_calls.m
1;

function address = double_on_the_gpu (image, kernels)
  gpu = rawcuda.shared ();
  buffer = gpu.upload (image);
  gpu.launch (gpu.load (kernels), "scale", {buffer, 2, numel(image)}, "elements", numel (image));
  address = buffer.address;  % a double holds it exactly
end

function image = carry_on (address, kernels)
  gpu = rawcuda.shared ();
  buffer = gpu.lookup (address);
  count = prod (buffer.shape);
  gpu.launch (gpu.load (kernels), "scale", {buffer, 10, count}, "elements", count);
  image = gpu.download (buffer);
  gpu.free (buffer);
end

kernels = fullfile (fileparts (mfilename ("fullpath")), "..", "..", "ptx", "vector.ptx");
image = reshape (single (1:48 * 64), 48, 64);
result = carry_on (double_on_the_gpu (image, kernels), kernels);
assert (result, 20 * image);
printf ("the second function found a %d x %d image, whose last pixel is now %d\n", size (result), result(end));
