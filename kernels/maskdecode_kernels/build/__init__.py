"""How the kernels become machine code, and how a process loads that."""
