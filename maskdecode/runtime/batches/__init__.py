"""Many sequences, advanced and masked by one call, on the CPU or on a GPU."""
