"""Who owns which elements, and how a gradient gets from autograd to its owner."""
