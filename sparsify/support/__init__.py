"""Plumbing that knows nothing of layers or kernels."""
