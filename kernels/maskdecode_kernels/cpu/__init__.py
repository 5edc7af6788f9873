"""The CPU driver: from a state to its mask. `kernels.py` has the entry points."""
