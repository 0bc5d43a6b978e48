% Prints the median seconds of a launch, an upload and a download. octave.py runs it.
gpu = rawcuda.Gpu ();
module = gpu.load (getenv ("KERNELS"));
x = gpu.upload (ones (32, 1, "single"));
for i = 1:str2double (getenv ("LAUNCHES"))
  tic;
  gpu.launch (module, "axpy", {x, x, 0.5, 32}, "grid", 1, "block", 32);
  launches(i) = toc;
end

array = rand (1000, 250 * str2double (getenv ("MEGABYTES")), "single");
for i = 1:3
  tic;
  buffer = gpu.upload (array);
  ups(i) = toc;
  tic;
  back = gpu.download (buffer);
  downs(i) = toc;
  assert (isequal (back, array));
  gpu.free (buffer);
end
printf ("%g %g %g\n", median (launches), median (ups), median (downs));
