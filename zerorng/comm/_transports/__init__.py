"""The transports, which move chunks of gradients and parameters between replicas."""
