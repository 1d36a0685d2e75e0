"""The public surface as plain data, and what a later surface has lost of an earlier one.

A surface maps a name, such as "zerorng.init" or "python -m zerorng plan --ranks", to a dict of facts about it. Nothing
that a class inherits from another library is in it, so it is the same with every version of torch.
"""

import argparse
import contextlib
import dataclasses
import dis
import functools
import importlib
import inspect
import itertools
import re
from pathlib import PurePath
from unittest import mock

MODULES = [
    "zerorng",
    *(f"zerorng.{name}" for name in ("optim", "rng", "nn", "data", "comm")),
    *(f"zerorng.integrations.{name}" for name in ("accelerate", "lightning", "transformers")),
]
# Each command, and a function that builds its parser and calls parse_args().
COMMANDS = {
    "python -m zerorng": "zerorng._cli.main:main",
    "python -m examples.gpt": "examples.gpt.options:parse",
    "python -m examples.finetune": "examples.finetune.options:parse",
    "python -m examples.elastic": "examples.elastic.__main__:main",
    "python -m examples.elastic.train": "examples.elastic.train:main",
}
_PROTOCOLS = {"__init__", "__call__", "__iter__", "__next__", "__len__", "__getitem__", "__enter__", "__exit__"}
_POSITIONAL, _VARIADIC = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"), ("VAR_POSITIONAL", "VAR_KEYWORD")


def of_module(module):
    """The surface of the names in a module's `__all__`."""
    surface = {}
    for name in module.__all__:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.isclass(value):
            surface |= _of_class(path, value, package=module.__name__.partition(".")[0])
        else:
            surface[path] = _facts(value)
    return surface


def of_command(command):
    """The surface of one of COMMANDS, which is stopped before it does any work."""
    module, _, function = COMMANDS[command].partition(":")
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse_args,
        contextlib.suppress(SystemExit),
    ):
        getattr(importlib.import_module(module), function)()
    return of_parser(command, parse_args.call_args.args[0])


def of_parser(command, parser):
    """The surface of a parser and its subcommands. Positional arguments go by their number."""
    surface, positionals = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                surface |= of_parser(f"{command} {name}", subparser)
            continue
        positionals += not action.option_strings
        for flag in action.option_strings or [f"<{positionals}>"]:
            surface[f"{command} {flag}"] = {
                "kind": "argument",
                "nargs": action.nargs,
                "default": _literal(action.default),
                "choices": action.choices and list(action.choices),
                "required": action.required,
            }
    return surface


def losses(released, current):
    """One line for each thing that worked with the `released` surface, and may not with the `current` one."""
    found = [f"{name} is new and required" for name, facts in current.items() if _is_new_demand(name, facts, released)]
    for name, facts in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        for fact, was in facts.items():
            if not _KEEPS.get(fact, lambda was, now: was == now)(was, now := current[name].get(fact)):
                found.append(f"{name}: {fact} changed from {was} to {now}")
    return found


def _of_class(path, cls, package):
    def is_ours(base):
        return base.__module__.partition(".")[0] == package

    # What another library's class derives from is that library's business, but for the builtin exceptions.
    ours = [base for base in cls.__mro__ if is_ours(base)]
    bases = {parent for base in ours for parent in base.__bases__}
    bases |= {base for base in cls.__mro__ if base.__module__ == "builtins"}
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in bases if base.__name__[0] != "_"}
    surface = {path: {"kind": "class", "bases": sorted(names - {"builtins.object", "typing.Generic"})}}
    for name in sorted({name for base in ours for name in vars(base) if name[0] != "_" or name in _PROTOCOLS}):
        surface[f"{path}.{name}"] = _facts(next(vars(base)[name] for base in ours if name in vars(base)))
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    assigned = [name for base in ours for name in _assigned_by(vars(base).get("__init__"))]
    for name in [*fields, *getattr(cls, "_fields", ()), *assigned]:
        if name[0] != "_":
            surface.setdefault(f"{path}.{name}", {"kind": "attribute"})
    return surface


def _assigned_by(constructor):
    """The attributes that a constructor sets on `self`."""
    instructions = dis.get_instructions(inspect.unwrap(constructor)) if constructor else ()
    return [
        store.argval
        for load, store in itertools.pairwise(instructions)
        # From Python 3.13, one instruction may load both the value and `self`.
        if store.opname == "STORE_ATTR" and load.argrepr.rpartition(" ")[2] == "self"
    ]


def _facts(value):
    if inspect.ismodule(value):
        return {"kind": "module"}
    if isinstance(value, property | functools.cached_property):
        return {"kind": "attribute"} | ({"settable": True} if getattr(value, "fset", None) else {})
    if isinstance(value, staticmethod | classmethod):
        return _facts(value.__func__) | {"kind": type(value).__name__}
    if not callable(value):
        return {"kind": "attribute"}
    parameters = [
        [parameter.name, parameter.kind.name]
        + [_literal(parameter.default)] * (parameter.default is not parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
    ]
    return {"kind": "function", "parameters": parameters}


def _literal(value):
    return repr(value.as_posix()) if isinstance(value, PurePath) else re.sub(r" at 0x\w+", "", repr(value))


def _keeps_parameters(was, now):
    """Old parameters keep their names, kinds, order and defaults. New ones are optional, and shift no old one."""
    if now is None:
        return False
    old_names = {name for name, *_ in was}
    kept, added = [p for p in now if p[0] in old_names], [p for p in now if p[0] not in old_names]
    if len(kept) != len(was) or any(new[: len(old)] != old for old, new in zip(was, kept, strict=True)):
        return False
    places = [name for name, kind, *_ in was if kind in (*_POSITIONAL, "VAR_POSITIONAL")]
    return [name for name, *_ in now[: len(places)]] == places and all(
        default or kind in _VARIADIC for _, kind, *default in added
    )


def _is_new_demand(name, facts, released):
    """Whether this is a required argument that a released command did not have."""
    return facts.get("required") and name not in released and f"{name.rpartition(' ')[0]} --help" in released


_KEEPS = {
    "parameters": _keeps_parameters,
    "bases": lambda was, now: set(was) <= set(now or ()),
    "choices": lambda was, now: now is None or (was is not None and set(was) <= set(now)),
    "required": lambda was, now: was or not now,
}
