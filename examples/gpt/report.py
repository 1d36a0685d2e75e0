"""What a finished run shows. Every rank calls these functions, because most of them are collective."""

from __future__ import annotations

import hashlib
import resource
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

import zerorng
from examples.gpt.model import GPT
from examples.gpt.text import Corpus


def summed_over_ranks(values: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


@torch.no_grad()
def validation_loss(model: GPT, tokens: Tensor, layout: zerorng.Layout) -> float:
    """The mean loss, in nats, of every token but the first, read in windows that don't overlap."""
    context = model.config.context
    whole = (len(tokens) - 1) // context * context
    batches = list(tokens[: whole + 1].unfold(0, context + 1, context).split(max(1, 4096 // context)))
    if whole + 1 < len(tokens):
        batches.append(tokens[None, whole:])
    total = torch.zeros((), dtype=torch.float64, device=layout.device)
    for batch in batches[layout.dp_rank :: layout.dp_size]:
        batch = batch.to(layout.device)
        total += F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten(), reduction="sum")
    return summed_over_ranks(total).item() / layout.tp_size / (len(tokens) - 1)


@torch.no_grad()
def sample(model: GPT, corpus: Corpus, device: torch.device, length: int = 300, temperature: float = 0.8) -> str:
    """The start of the validation text, as the model continues it."""
    tokens, generator = corpus.validation[:1].tolist(), zerorng.rng.generator("sample")
    for _ in range(length):
        logits = model(torch.tensor([tokens[-model.config.context :]], device=device))[0, -1].float().cpu()
        tokens.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
    return "".join(corpus.alphabet[token] for token in tokens)


def weight_hash(model: GPT) -> str:
    digest = hashlib.sha256()
    for weight in model.state_dict().values():
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        digest.update(whole.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def memory_table(optimizer: zerorng.ShardedOptimizer, layout: zerorng.Layout) -> str:
    """What each rank holds between steps, beside what an unsharded job holds on every rank."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    itemsize = weights[0].itemsize
    state_copies = 2 if itemsize == 4 else 3  # Adam's moments, and a master of 16-bit weights

    def row(name: str, weight_numel: int, owned_numel: int, moment_bytes: int, peak: str) -> str:
        parts = [itemsize * weight_numel, 4 * owned_numel, state_copies * moment_bytes]
        return f"{name:<12}" + "".join(f"{size / 1e6:>11.2f}" for size in (*parts, sum(parts))) + f"{peak:>14}"

    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    counts = torch.zeros(layout.world_size, 4, dtype=torch.int64)
    counts[layout.rank, 0] = sum((w.to_local() if isinstance(w, DTensor) else w).numel() for w in weights)
    moments = [state["exp_avg"] for state in optimizer.state.values() if "exp_avg" in state]
    counts[layout.rank, 1:] = torch.tensor(
        [sum(map(Tensor.numel, moments)), sum(m.nbytes for m in moments), peak_bytes]
    )
    lines = ["Memory, MB      weights  gradients  optimizer      total  process peak"]
    for rank, (*sizes, peak_bytes) in enumerate(summed_over_ranks(counts.to(layout.device)).tolist()):
        lines.append(row(f"rank {rank}", *sizes, f"{peak_bytes / 1e6:.0f}"))
    numel = sum(weight.numel() for weight in weights)
    return "\n".join([*lines, row("unsharded", numel, numel, 4 * numel, "").rstrip()])


def plot_losses(losses: list[float], validation: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, linewidth=0.7, label="training")
    axes.plot(len(losses), validation, "o", label=f"validation: {validation:.3f}")
    axes.set(xlabel="step", ylabel="loss, nats a character")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
