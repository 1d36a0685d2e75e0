"""How ranks agree on which collective comes next. No tensors."""
