"""A framework is imported only by its own integration, and a missing one names the extra."""

import importlib
import sys

import pytest

from tests.ranks import run_ranks

FRAMEWORKS = ("transformers", "accelerate", "lightning", "pytorch_lightning")


def import_without_frameworks():
    importlib.import_module("zerorng.integrations")
    loaded, errors = [name for name in FRAMEWORKS if name in sys.modules], {}
    sys.modules.update(dict.fromkeys([*FRAMEWORKS, "lightning_fabric"]))
    for name in FRAMEWORKS:
        try:
            importlib.import_module(f"zerorng.integrations.{name}")
        except ModuleNotFoundError as error:
            errors[name] = str(error)
    return loaded, errors


def test_frameworks_are_optional():
    [(loaded, errors)] = run_ranks(1, import_without_frameworks)
    assert loaded == []
    for name in FRAMEWORKS:
        package = name.replace("pytorch_lightning", "lightning_fabric")
        assert errors[name].endswith(
            f'needs the package {package}. In a clone of zerorng, run: pip install ".[{name}]"'
        )


def import_after_losing_methods():
    """In one process, since the frameworks take seconds to import."""
    lost = {
        "lightning": ("lightning.pytorch.strategies", "DDPStrategy", "configure_ddp"),
        "transformers": ("transformers", "Trainer", "_wrap_model"),
        "accelerate": ("accelerate", "Accelerator", "prepare_model"),
    }
    for name, (module, kind, method) in lost.items():
        sys.modules.pop(f"zerorng.integrations.{name}", None)
        delattr(getattr(importlib.import_module(module), kind), method)
        with pytest.raises(ImportError, match=rf"{name} [\d.]+ has no {kind}\.{method}, which zerorng overrides"):
            importlib.import_module(f"zerorng.integrations.{name}")


def test_an_override_whose_method_has_vanished_is_refused():
    run_ranks(1, import_after_losing_methods)
