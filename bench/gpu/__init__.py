"""`python -m bench.gpu`: the CUDA tests and microbenchmarks, with no network."""
