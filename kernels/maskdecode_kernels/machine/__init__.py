"""The records, and the step function that the CPU and CUDA drivers share."""
