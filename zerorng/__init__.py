"""A ZeRO-2 optimizer for PyTorch with seeding built in."""
