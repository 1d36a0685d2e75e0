"""The rules of docs/architecture.md that neither ruff nor import-linter can check."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "zerorng"
FILES = sorted(PACKAGE.rglob("*.py"))
CORE = ("_plan", "_protocol", "_grads", "_engine", "optim", "comm", "rng")
# Attributes of torch's and Python's objects, which are there to be assigned to.
FOREIGN = {"grad", "grad_dtype", "data", "atexit", "allow_tf32", "__class__"}
# The public tables of a torch optimizer and of os, and the dicts of a value that is being filled in.
OPEN_CONTAINERS = {"state", "param_groups", "sharded", "whole", "kept", "environ"}


def nodes(paths, *kinds):
    for path in paths:
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds))


def where(path, node):
    return f"{path.relative_to(PACKAGE)}:{node.lineno}"


def writes_anothers_field(node):
    """Whether this is `x.field = ...` or `x.field[...] = ...`, or a `del` of either, for any x but self."""
    if isinstance(node.ctx, ast.Load):
        return False
    excused = OPEN_CONTAINERS if isinstance(node, ast.Subscript) else FOREIGN
    while isinstance(node, ast.Subscript):
        node = node.value
    return (
        isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls") and node.attr not in excused
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("self.log = []", False),
        ("self.present[used] = True", False),
        ("tensor.grad = None", False),
        ("grads.log = []", True),
        ("self.engine.progress += 1", True),
        ("grads.shards.divisors[chosen] = 2", True),
        ("del runtime.parts", True),
    ],
)
def test_the_check_of_writes(line, expected):
    targets = [node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Attribute | ast.Subscript)]
    assert any(map(writes_anothers_field, targets)) is expected


def test_an_object_of_the_core_writes_only_its_own_fields():
    core = [path for path in FILES if path.relative_to(PACKAGE).parts[0] in CORE]
    found = [
        where(path, node) for path, node in nodes(core, ast.Attribute, ast.Subscript) if writes_anothers_field(node)
    ]
    assert len(core) > 50 and found == []


def test_every_class_says_what_it_is():
    assert [where(path, node) for path, node in nodes(FILES, ast.ClassDef) if not ast.get_docstring(node)] == []


def test_only_compat_looks_at_the_call_stack_or_imports_torchs_private_modules():
    others = [path for path in FILES if path.parent.name != "_compat"]
    peeks = {"currentframe", "_getframe", "f_back", "f_locals", "getrefcount", "extract_stack"}
    found = [where(path, node) for path, node in nodes(others, ast.Attribute) if node.attr in peeks]
    for path, node in nodes(others, ast.Import, ast.ImportFrom):
        names = [".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names]
        found += [where(path, node) for name in names if name.startswith("torch.") and "._" in name]
    assert found == []
