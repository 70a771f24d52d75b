"""What is computed, as frozen data without tensors, and its reference results."""
