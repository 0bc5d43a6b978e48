"""Named device memory that outlives its process, at the same address in every process."""
