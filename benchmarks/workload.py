"""What is trained: the model, its batches and its loss, the same for every contender."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ADAMW = {"lr": 3e-4, "weight_decay": 0.1}
MAX_GRAD_NORM = 1.0
_TINY_WIDTH, _TINY_BLOCKS = 16, 10


@dataclass(frozen=True)
class Workload:
    """The defaults are a GPT of 33.6M parameters."""

    layers: int = 8
    width: int = 512
    vocabulary: int = 8192
    tokens: int = 128  # in one micro-batch
    microbatches: int = 1  # a rank a step
    dtype: str = "float32"
    dropout: float = 0.0
    tiny_tensors: int = 0  # Above 0, the model is that many tiny tensors and not a GPT.

    def model(self) -> nn.Module:
        from examples.gpt.model import GPT, GPTConfig  # It needs einops, which `make gpu-bench` does without.

        torch.manual_seed(0)
        if self.tiny_tensors:
            return TinyTensors(self.tiny_tensors)
        heads = max(self.width // 64, 1)
        config = GPTConfig(self.vocabulary, self.tokens, self.layers, heads, self.width, self.dropout, tied=False)
        # Built in its dtype, or an FP32 copy would set the peak of memory.
        torch.set_default_dtype(getattr(torch, self.dtype))
        try:
            return GPT(config)
        finally:
            torch.set_default_dtype(torch.float32)

    def loss(self, model: nn.Module, step: int, index: int, device: torch.device) -> Tensor:
        """The loss of a step's micro-batch. Low tokens are the likeliest, so that there is something to learn."""
        draws = torch.rand(self.tokens + 1, generator=torch.Generator().manual_seed(step * 4099 + index))
        tokens = (draws**4 * (_TINY_WIDTH if self.tiny_tensors else self.vocabulary)).long().to(device)
        return F.cross_entropy(model(tokens[None, :-1])[0].float(), tokens[1:])

    def describe(self) -> str:
        model = f"A GPT of {self.layers} layers, width {self.width} and vocabulary {self.vocabulary:,}"
        model = f"{self.tiny_tensors:,} tiny tensors" if self.tiny_tensors else model
        batches = f"{self.microbatches} micro-batches of " if self.microbatches > 1 else ""
        return f"{model}, in {self.dtype}, with {batches}{self.tokens:,} tokens a rank a step"


class TinyTensors(nn.Module):
    """Narrow residual layers, a weight and a bias each, in a few blocks for FSDP2 to wrap."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        layers = tensors // 2 // _TINY_BLOCKS
        self.blocks = nn.Sequential(*(nn.Sequential(*(_Layer() for _ in range(layers))) for _ in range(_TINY_BLOCKS)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.blocks(F.one_hot(tokens, _TINY_WIDTH).float())


class _Layer(nn.Linear):
    def __init__(self) -> None:
        super().__init__(_TINY_WIDTH, _TINY_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x.add(super().forward(x).tanh(), alpha=0.02)
