"""What `torch.compile(model, backend="sparsify")` is made of."""
