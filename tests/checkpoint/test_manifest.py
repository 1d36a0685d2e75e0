"""The manifest reader takes any bytes, and either understands them or raises CheckpointError."""

import contextlib
import copy
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zerorng
from tests.checkpoint import format_1, format_2
from tests.checkpoint.support import fields_of, refusal, rewrite_manifest
from tests.checkpoint.test_cli import command
from zerorng._checkpoint import manifest

FOLDERS = {1: format_1.FOLDER, 2: format_2.FOLDER}
TEXT, FIELDS = (
    (FOLDERS[2] / "manifest.json").read_bytes(),
    {version: fields_of(FOLDERS[version]) for version in FOLDERS},
)
fuzz = settings(max_examples=200, derandomize=True, database=None, deadline=None)


def _spots(node, keys=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield (*keys, key)
        yield from _spots(child, (*keys, key))


def _changed(version, keys, value):
    fields = node = copy.deepcopy(FIELDS[version])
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
        [None, True, -1, 0, 1, 2, 2**31, 2**61, 2**70, 0.5, "", "../x", "float64", *FIELDS[2]["tensors"]][:16]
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
@pytest.mark.parametrize("version", FOLDERS)
def test_any_edit_under_a_right_checksum_is_read_or_refused(tmp_path, version):
    path = shutil.copytree(FOLDERS[version], tmp_path / "checkpoint")

    @settings(fuzz, max_examples=200)
    @given(st.sampled_from(list(_spots(FIELDS[version]))), st.just(...) | _json)
    def check(keys, value):
        rewrite_manifest(path, _changed(version, keys, value), version=version)
        if command("inspect", path, "--tensors") == 0:
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            assert command("export", path, tmp_path / "out") in (0, 1)
        with contextlib.suppress(zerorng.CheckpointError):
            zerorng.load(path)

    check()


_TENSOR, _OLD_TENSOR = (("tensors", next(iter(FIELDS[version]["tensors"]))) for version in (2, 1))


@pytest.mark.parametrize(
    ("keys", "value", "why"),
    [
        (("files", 0, "name"), "../secret.safetensors", "not the name of rank 0's file"),
        (("id",), "../../0123456789", "id is malformed"),
        (("files", 0, "blocks"), 2**40, "too short"),
        ((*_TENSOR, "shape"), [2**40], "do not cover"),
        ((*_TENSOR, "shape"), [2**40, 2**40, 0], "too large"),
        ((*_OLD_TENSOR, "runs", 0, 3), 2**40, "outside its file"),
        ((*_TENSOR, "stripes", 0, 1), 3, "a file is unknown"),
        ((*_TENSOR, "stripes", 0), [0, 0, 1, 2, -1], "a file is unknown"),
        ((*_TENSOR, "stripes", 0, 3), 0, "gap or overlap"),
        ((*_TENSOR, "dtype"), "load", "dtype 'load' is unknown"),
        (("layout", "coordinates", 1), [2**40, 0, 0, 0], "layout is malformed"),
        (("objects", "step", "variants", 0, "state"), {"pickle": ["os", "system"]}, "tag 'pickle' is unknown"),
    ],
)
def test_names_and_sizes_are_checked_before_use(tmp_path, keys, value, why):
    version = 1 if "runs" in keys else 2
    rewrite_manifest(tmp_path, _changed(version, keys, value), version=version)
    assert why in refusal(manifest.read, tmp_path)


def test_depth_and_length_are_checked_before_parsing(tmp_path, monkeypatch):
    (tmp_path / "manifest.json").write_bytes(b'["]\\"]",' * 100_000)
    assert "nested more than" in refusal(manifest.read, tmp_path)
    monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
    assert "at most 1000" in refusal(manifest.read, tmp_path)
