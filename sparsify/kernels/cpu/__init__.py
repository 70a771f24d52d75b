"""The CPU engine, in C, and the kernels that it runs."""
