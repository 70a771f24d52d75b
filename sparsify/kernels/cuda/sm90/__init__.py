"""What the CUDA kernels for sm_90 share: building, launching, and the pipeline of convolve.cu."""
