"""Who owns which elements, and which go in which chunk, in what order. No tensors and no processes."""
