"""Move a batch to a device and back: CPU, CUDA, any other."""
