"""How an optimizer class may be sharded: known for torch's, and found out by a probe for any other."""

import copy
from typing import Any

import torch

from zerorng._compat.optimizers import Muon, step_without_hooks
from zerorng.optim._options import ELEMENTS, TENSORS
from zerorng.optim._state_format import TORCH_KEYS, StateFormat

_optim = torch.optim
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD")
_KNOWN: dict[type, str] = {getattr(_optim, name): ELEMENTS for name in _ELEMENTWISE}
_KNOWN |= {_optim.Adafactor: TENSORS, Muon: TENSORS}
_KNOWN_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
REFUSED = {
    _optim.LBFGS: "LBFGS can't be sharded: it searches along one direction over all parameters, and keeps one history "
    "for them all. Use torch.optim.LBFGS in one process.",
    _optim.SparseAdam: "SparseAdam can't be sharded: it updates only the rows in a sparse gradient, and zerorng's "
    "gradients are dense. Use zerorng.optim.Adam, which also takes sparse embedding gradients.",
}


def state_format_of(optimizer_class: Any, partition: str | None, defaults: dict[str, Any]) -> StateFormat:
    """The format of the class's state. It raises if the class can't run with this partition."""
    if not isinstance(optimizer_class, type) or not issubclass(optimizer_class, _optim.Optimizer):
        raise TypeError(
            f"optimizer_class={optimizer_class!r} must be a class such as torch.optim.AdamW, not an instance."
        )
    name = optimizer_class.__name__
    for refused, reason in REFUSED.items():
        if issubclass(optimizer_class, refused):
            raise ValueError(reason)
    if optimizer_class.__module__.startswith("zerorng."):
        raise TypeError(f"optimizer_class={name} is sharded already. Use it directly, or pass torch.optim's class.")
    known = _KNOWN.get(optimizer_class)
    if known == TENSORS and partition == ELEMENTS:
        raise ValueError(f'{name} is not elementwise, so partition="elements" would give wrong updates. Leave it out.')
    if known is not None:
        return StateFormat((partition or known) == TENSORS, _KNOWN_SCALARS, steps_are_tensors=True, keys=TORCH_KEYS)
    if partition is None:
        raise ValueError(
            f'zerorng does not know {name}. Pass partition="elements" if each element\'s update depends on that '
            'element alone, as in Adam, or partition="tensors" if it depends on the whole tensor, as in LAMB.'
        )
    with torch.random.fork_rng(devices=[]):
        return StateFormat(partition == TENSORS, _probe(optimizer_class, partition, defaults))


def _probe(optimizer_class: type, partition: str, defaults: dict[str, Any]) -> frozenset[str]:
    """Train two matrices together, and again as ranks would hold them. The weights must come out the same."""
    name, generator = optimizer_class.__name__, torch.Generator().manual_seed(0)
    # For each matrix: its start, then three gradients. Rows differ in scale, so that any norm over them shows.
    scales = torch.logspace(-1, 1, 16, device="cpu", dtype=torch.float32)[:, None]
    data = [torch.randn(4, 16, 24, generator=generator, device="cpu", dtype=torch.float32) * scales * k for k in (1, 9)]
    # A schedule often starts from lr=0, at which every optimizer would pass.
    defaults = defaults | ({"lr": 0.01} if isinstance(defaults.get("lr"), int | float) else {})

    def train(runs: list[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        params = [torch.nn.Parameter(run[0].clone()) for run in runs]
        optimizer = optimizer_class(params, **copy.deepcopy(defaults))
        before = _group_values(optimizer)
        for step in (1, 2, 3):
            for param, run in zip(params, runs, strict=True):
                param.grad = run[step].clone()
            step_without_hooks(optimizer)
        if set(map(id, optimizer.state)) - set(map(id, params)) or before != _group_values(optimizer):
            raise ValueError(
                f"{name} keeps state that belongs to no one parameter, in its groups or under a key of its own, so "
                "it can't be split over ranks or saved whole. Use an optimizer with all its state in state[p]."
            )
        return [param.detach() - run[0] for param, run in zip(params, runs, strict=True)], optimizer

    together, _ = train(data)
    _require_alike(
        [train([run])[0][0] for run in data],
        together,
        f"{name}'s update of one parameter depends on the others, or on random numbers, so its state can't be told "
        "apart by parameter. If it clips by a global norm, switch that off and pass max_grad_norm=.",
    )
    if partition == TENSORS:
        return frozenset()
    claim = f'{name} is not elementwise: %s. Pass partition="tensors".'
    try:
        parts = [[train([part]) for part in run.flatten(1).split([128, 256], dim=1)] for run in data]
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise ValueError(claim % f"on a flat slice it raises {error!r}") from error
    sliced = [torch.cat([change for (change,), _ in halves]).view(16, 24) for halves in parts]
    _require_alike(sliced, together, claim % "slices of a tensor get other updates than the whole does")
    scalars = set()
    for key, value in next(iter(parts[0][0][1].state.values()), {}).items():
        if isinstance(value, int | float | None) or (isinstance(value, torch.Tensor) and value.numel() == 1):
            scalars.add(key)
        elif not isinstance(value, torch.Tensor) or value.shape != (128,):
            raise ValueError(claim % f"its state {key!r} has neither one value nor one for each element")
    return frozenset(scalars)


def _group_values(optimizer: torch.optim.Optimizer) -> str:
    return repr([{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups])


def _require_alike(changes: list[torch.Tensor], expected: list[torch.Tensor], message: str) -> None:
    for change, wanted in zip(changes, expected, strict=True):
        if not (change - wanted).norm() <= 1e-3 * wanted.norm():
            raise ValueError(message)
