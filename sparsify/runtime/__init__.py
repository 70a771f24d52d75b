"""What a compiled model is made of, and what runs when it is called."""
