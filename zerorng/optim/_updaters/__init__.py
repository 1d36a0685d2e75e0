"""What updates a rank's shards: zerorng's fused kernels, or the user's own optimizer class."""
