"""A GPT in plain torch. Only its dropout comes from zerorng, so that splitting the heads keeps the masks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor, nn

from zerorng.nn import Dropout

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class GPTConfig:
    vocabulary: int
    context: int = 64
    layers: int = 4
    heads: int = 4
    width: int = 128
    dropout: float = 0.0
    bias: bool = False
    tied: bool = True  # the head shares the token embedding's weight

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"A width of {self.width} can't be cut into {self.heads} heads. Use a multiple of it.")


class Attention(nn.Module):
    """Causal self-attention over all the heads, or over this rank's run of them."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.head_width = config.width // config.heads
        self.first_head = 0
        self.qkv = nn.Linear(config.width, 3 * config.width, config.bias)
        self.out = nn.Linear(config.width, config.width, config.bias)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        # Heads are outermost, so an equal cut of `qkv`'s rows gives each tensor rank whole heads.
        q, k, v = rearrange(self.qkv(x), "b t (h qkv d) -> qkv b h t d", qkv=3, d=self.head_width)
        if self.training and self.dropout.p > 0:
            length = x.shape[1]
            future = torch.full((length, length), -math.inf, dtype=q.dtype, device=q.device).triu(1)
            scores = einsum(q / math.sqrt(self.head_width), k, "b h t d, b h s d -> b h t s") + future
            y = self.dropout(scores.softmax(-1), shard=(1, self.first_head, self.heads)) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(rearrange(y, "b h t d -> b t (h d)"))


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, bias=config.bias)
        self.attention = Attention(config)
        self.mlp_norm = nn.LayerNorm(config.width, bias=config.bias)
        self.up = nn.Linear(config.width, 4 * config.width, config.bias)
        self.down = nn.Linear(4 * config.width, config.width, config.bias)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    """Maps tokens (batch, time) to the logits (batch, time, vocabulary) of each one's successor."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, bias=config.bias)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        if config.tied:
            self.head.weight = self.tokens.weight

        for name, parameter in self.named_parameters():
            if name.endswith(("out.weight", "down.weight")):  # two of these a layer add up in the residual stream
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * config.layers))
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.dropout(self.tokens(tokens) + self.positions(positions))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def split_over(model: GPT, mesh: DeviceMesh) -> None:
    """Give each rank of the one-dimensional `mesh` its share of every block's heads and hidden units."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    heads_per_rank, left_over = divmod(model.config.heads, mesh.size())
    if left_over:
        raise ValueError(f"{mesh.size()} tensor ranks can't share {model.config.heads} heads. Use a multiple of it.")
    for block in cast("list[Block]", model.blocks):
        plan = {
            "attention.qkv": ColwiseParallel(),
            "attention.out": RowwiseParallel(),
            "up": ColwiseParallel(),
            "down": RowwiseParallel(),
        }
        parallelize_module(block, mesh, plan)
        block.attention.first_head = mesh.get_local_rank() * heads_per_rank
