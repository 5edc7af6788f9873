"""Benchmarks. `python -m bench` runs the one for the CPU; see docs/benchmarks.md."""
