"""A text as blocks of tokens."""

from __future__ import annotations

from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from examples.gpt.text import load_corpus

Blocks = list[dict[str, torch.Tensor]]


def cut_into_blocks(
    path: Path | None, encoding: str | None, tokenizer: PreTrainedTokenizerBase, context: int
) -> tuple[Blocks, Blocks]:
    """Blocks to train on, and blocks from the text's last tenth to validate on."""
    corpus = load_corpus(path, context, encoding)

    def blocks(characters: torch.Tensor) -> Blocks:
        text = "".join(corpus.alphabet[index] for index in characters.tolist())
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        if len(tokens) < context:
            raise ValueError(
                f"{corpus.name} is too short: a part of it has {len(tokens)} tokens, and --context is {context}. "
                "Give a longer text or a shorter context."
            )
        return [{"input_ids": block, "labels": block} for block in tokens.unfold(0, context, context)]

    return blocks(corpus.train), blocks(corpus.validation)
