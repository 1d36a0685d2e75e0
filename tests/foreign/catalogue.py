"""Other packages' optimizers, each as a function that builds it for a model as that package's users would."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import types

import torch

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes looks for kernels there when it is imported.


def groups(model):
    """The usual two: matrices with decay, and the rest."""
    params = list(model.parameters())
    return [
        {"params": [param for param in params if param.dim() > 1], "weight_decay": 0.1},
        {"params": [param for param in params if param.dim() < 2], "weight_decay": 0.0},
    ]


def muon_groups(model):
    first, second = groups(model)
    second["params"].append(first["params"].pop(0))  # The original package's Muon fails on a convolution's kernel.
    return [first | {"use_muon": True}, second | {"use_muon": False}]


def low_rank_groups(model):
    low_rank = {"rank": 4, "update_proj_gap": 3, "scale": 0.5, "projection_type": "std"}
    return [{"params": matrices(model)} | low_rank, {"params": [p for p in model.parameters() if p.dim() != 2]}]


def matrices(model):
    return [param for param in model.parameters() if param.dim() == 2]


def _classes(module):
    found = vars(module).items()
    return {name: each for name, each in found if isinstance(each, type) and issubclass(each, torch.optim.Optimizer)}


def _builder(kind, pick=groups, **arguments):
    return lambda model: kind(pick(model), **arguments)


def timm():
    if "timm" not in sys.modules and importlib.util.find_spec("torchvision") is None:
        # Its models need torchvision, and its optimizers don't.
        package, models = types.ModuleType("timm"), types.ModuleType("timm.models")
        package.__spec__ = importlib.util.find_spec("timm")
        package.__path__, models.group_parameters = package.__spec__.submodule_search_locations, None
        sys.modules.update({"timm": package, "timm.models": models})
    optim = importlib.import_module("timm.optim")
    names = [name for name in optim.list_optimizers() if not name.startswith(("fused", "bnb"))]  # Other packages'.
    create = functools.partial(optim.create_optimizer_v2, lr=0.01, weight_decay=0.1)
    return {name: lambda model, name=name: create(groups(model), name) for name in [*names, "lookahead_adamw"]}


def pytorch_optimizer():
    package = importlib.import_module("pytorch_optimizer")
    found = {}
    for kind in package.optimizer.OPTIMIZERS.values():
        takes = inspect.signature(kind).parameters
        arguments = {name: 100 for name in ("num_iterations", "num_data") if name in takes}
        if "model" in takes and "params" not in takes:
            found[kind.__name__] = _builder(kind, lambda model: model)
        elif "optimizer" in takes:
            found[kind.__name__] = _builder(kind, _builder(torch.optim.AdamW))
        elif not kind.__module__.startswith("torch."):
            pick = muon_groups if "use_muon" in inspect.getsource(kind) else groups
            pick = matrices if kind.__name__ in ("SpectralSphere", "DeMo", "LoRARite") else pick
            pick = low_rank_groups if kind.__name__ in ("APOLLO", "Fira", "GaLore") else pick
            found[kind.__name__] = _builder(kind, pick, **arguments)
    for name in ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC"):
        found[name] = _builder(getattr(package, name), _builder(torch.optim.AdamW))
    for name in ("SAM", "FriendlySAM", "LookSAM"):
        found[name] = _builder(getattr(package, name), base_optimizer=torch.optim.AdamW)
    return found


def schedulefree():
    return {name: _builder(kind, lr=0.01) for name, kind in _classes(importlib.import_module("schedulefree")).items()}


def prodigyopt():
    return {"Prodigy": _builder(importlib.import_module("prodigyopt").Prodigy, d0=1e-3)}


def torchao():
    found = _classes(importlib.import_module("torchao.optim")).items()
    return {name: _builder(kind) for name, kind in found if name.startswith("Adam")}


def bitsandbytes():
    found = _classes(importlib.import_module("bitsandbytes.optim")).items()
    with_momentum = ("SGD", "LARS", "PytorchLARS")
    return {
        name: _builder(kind, lr=0.01, **({"momentum": 0.9} if name.startswith(with_momentum) else {}))
        for name, kind in found
    }


def muon():
    package = importlib.import_module("muon")
    return {
        "SingleDeviceMuon": _builder(package.SingleDeviceMuon, matrices),
        "SingleDeviceMuonWithAuxAdam": _builder(package.SingleDeviceMuonWithAuxAdam, muon_groups),
    }


PACKAGES = {
    each.__name__: functools.cache(each)
    for each in (timm, pytorch_optimizer, schedulefree, prodigyopt, torchao, bitsandbytes, muon)
}
