"""What takes gradients from autograd to their owners, in step with the other replicas."""
