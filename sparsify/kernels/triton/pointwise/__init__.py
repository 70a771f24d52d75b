"""Single passes over a tensor, which follow any kernel, sparse ones included."""
