"""Kernels in CUDA C++, built by NVRTC at run time. Each architecture has a folder."""
