"""The CUDA tests and the GPU benchmarks, in parts that each run alone."""
