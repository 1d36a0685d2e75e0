"""The manifest reader takes any bytes, and either understands them or raises CheckpointError."""

import contextlib
import copy
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zerorng
from tests.checkpoint.format_1 import FOLDER
from tests.checkpoint.support import fields_of, refusal, rewrite_manifest
from tests.checkpoint.test_cli import command
from zerorng._checkpoint import manifest

TEXT, FIELDS = (FOLDER / "manifest.json").read_bytes(), fields_of(FOLDER)
fuzz = settings(max_examples=200, derandomize=True, database=None, deadline=None)


def _spots(node, keys=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield (*keys, key)
        yield from _spots(child, (*keys, key))


def _changed(keys, value):
    fields = node = copy.deepcopy(FIELDS)
    for key in keys[:-1]:
        node = node[key]
    if value is ...:
        del node[keys[-1]]
    else:
        node[keys[-1]] = value
    return fields


_tags = st.sampled_from(["tensor", "shard", "dict", "ndarray", "numpy_scalar", "deque", "range", "device", "size", "x"])
_json = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 1, 2, 2**31, 2**61, 2**70, 0.5, "", "../x", "float64", *FIELDS["tensors"]][:16]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_tags, inner, max_size=1),
    max_leaves=4,
)


@fuzz
@given(st.integers(0, len(TEXT)), st.integers(0, 50), st.binary(max_size=8))
def test_any_edit_of_the_bytes_is_refused(start, length, insert):
    text = TEXT[:start] + insert + TEXT[start + length :]
    if text != TEXT:
        assert "manifest.json" in refusal(manifest.parse, text, Path("manifest.json"))


@pytest.mark.filterwarnings("ignore")
def test_any_edit_under_a_right_checksum_is_read_or_refused(tmp_path):
    path = shutil.copytree(FOLDER, tmp_path / "checkpoint")

    @settings(fuzz, max_examples=300)
    @given(st.sampled_from(list(_spots(FIELDS))), st.just(...) | _json)
    def check(keys, value):
        rewrite_manifest(path, _changed(keys, value))
        if command("inspect", path, "--tensors") == 0:
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            assert command("export", path, tmp_path / "out") in (0, 1)
        with contextlib.suppress(zerorng.CheckpointError):
            zerorng.load(path)

    check()


_TENSOR = ("tensors", next(iter(FIELDS["tensors"])))


@pytest.mark.parametrize(
    ("keys", "value", "why"),
    [
        (("files", 0, "name"), "../secret.safetensors", "not the name of rank 0's file"),
        (("id",), "../../0123456789", "id is malformed"),
        (("files", 0, "blocks"), 2**40, "too short"),
        ((*_TENSOR, "shape"), [2**40], "do not cover"),
        ((*_TENSOR, "shape"), [2**40, 2**40, 0], "too large"),
        ((*_TENSOR, "runs", 0, 3), 2**40, "outside its file"),
        ((*_TENSOR, "dtype"), "load", "dtype 'load' is unknown"),
        (("layout", "coordinates", 1), [2**40, 0, 0, 0], "layout is malformed"),
        (("objects", "step", "variants", 0, "state"), {"pickle": ["os", "system"]}, "tag 'pickle' is unknown"),
    ],
)
def test_names_and_sizes_are_checked_before_use(tmp_path, keys, value, why):
    rewrite_manifest(tmp_path, _changed(keys, value))
    assert why in refusal(manifest.read, tmp_path)


def test_depth_and_length_are_checked_before_parsing(tmp_path, monkeypatch):
    (tmp_path / "manifest.json").write_bytes(b'["]\\"]",' * 100_000)
    assert "nested more than" in refusal(manifest.read, tmp_path)
    monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
    assert "at most 1000" in refusal(manifest.read, tmp_path)
