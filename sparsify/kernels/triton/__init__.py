"""What the Triton kernels share. Only files named `*programs.py` import Triton."""
