"""Tensors as raw bytes."""

import torch


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 tensor of the elements in row-major order. It shares a contiguous tensor's memory."""
    # A contiguous tensor may still have any stride on a dimension of length 1.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
