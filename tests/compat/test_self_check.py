"""A torch that has moved on gives one clear error, and no wrong numbers."""

import pytest
import torch

from tests.ranks import run_python
from zerorng._compat import cpu_generator, self_check


def test_importing_names_every_interface_that_has_gone():
    program = "import torch; del torch._C._dispatch_keys, torch._C._current_graph_task_id; import zerorng"
    last_line = run_python("-c", program, check=False).stderr.splitlines()[-1]
    assert last_line.startswith(f"ImportError: torch {torch.__version__} has changed")
    assert "torch._C._current_graph_task_id, torch._C._dispatch_keys. Upgrade zerorng" in last_line


@pytest.mark.parametrize(("version", "is_taken"), [("2.7.1+cu126", False), ("2.8.0a0+nv25", True), ("3.0.0", True)])
def test_only_an_old_version_is_refused_for_its_number(monkeypatch, version, is_taken):
    monkeypatch.setattr(torch, "__version__", version)
    if is_taken:
        assert self_check.check_core() is None
    else:
        with pytest.raises(ImportError, match=r"needs torch 2\.8 or newer, but this is 2\.7\.1"):
            self_check.check_core()


@pytest.mark.parametrize(("name", "value"), [("CPU_STATE_BYTES", 5064), ("_WORDS", 200)])
def test_another_layout_of_the_generators_state_is_refused(monkeypatch, name, value):
    monkeypatch.setattr(cpu_generator, name, value)
    if name == "_WORDS":  # The same size, with the words elsewhere.
        monkeypatch.setattr(cpu_generator, "_HEADER", cpu_generator.struct.Struct("=QiiQ8x"))
    with pytest.raises(ImportError, match="the layout of the CPU generator's state"):
        self_check.check_core()


def test_the_compilers_interfaces_are_checked_too(monkeypatch):
    monkeypatch.delattr("torch._dynamo.eval_frame.skip_code")
    with pytest.raises(ImportError, match=r"torch\._dynamo\.eval_frame\.skip_code"):
        self_check.check_compiler.__wrapped__()
