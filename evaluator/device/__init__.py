"""CPUs and GPUs: shared memory, the GPU lock and the precision policy."""
