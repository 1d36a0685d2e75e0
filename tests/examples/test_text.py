import codecs
import gzip
import random
import unicodedata

import pytest
import torch

from examples.gpt.text import load_corpus, read_text

TEXT = "Café society — “naïve”, she said, and paid €5.\nThe second line is plain, and\tso is the third.\n" * 3
RUSSIAN = "Мороз и солнце; день чудесный!\n" * 3


def saved(tmp_path, raw):
    path = tmp_path / "text.txt"
    path.write_bytes(raw)
    return path


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, line_end):
    assert read_text(saved(tmp_path, TEXT.replace("\n", line_end).encode(encoding)))[0] == TEXT


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), TEXT),
        (TEXT.encode("utf-8-sig") * 2, TEXT * 2),  # two files, joined
        (TEXT.encode() + b"\x1a", TEXT),  # DOS's end of file
        (unicodedata.normalize("NFD", TEXT).encode(), TEXT),
        (RUSSIAN.encode(), RUSSIAN),
        (RUSSIAN.encode("utf-16-le"), RUSSIAN),
        ("春眠不觉晓 🌸\n".encode("utf-16"), "春眠不觉晓 🌸\n"),
    ],
)
def test_marks_accents_and_other_scripts(tmp_path, raw, text):
    assert read_text(saved(tmp_path, raw))[0] == text


def test_another_encoding_must_be_named(tmp_path):
    path = saved(tmp_path, RUSSIAN.encode("cp1251"))
    with pytest.raises(ValueError, match="--encoding"):
        read_text(path)
    assert read_text(path, "cp1251")[0] == RUSSIAN


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (codecs.BOM_UTF16_LE, "is empty"),
        (TEXT.encode(), "too short: it has 282 characters, and --context 64 needs 650"),
        (gzip.compress(TEXT.encode(), mtime=0), "is binary"),
        (random.Random(0).randbytes(4096), "is binary"),
        (TEXT.encode() + b"\0", "line 7 has a NUL byte"),
        (bytes(4096), "is binary"),
        (torch.arange(4096, dtype=torch.int16).remainder(60).numpy().tobytes(), "is binary"),
        (TEXT.encode() + "é\n".encode("cp1252"), "not valid utf-8: line 7 has the byte 0xe9"),
        (TEXT.encode("utf-16")[:-1], "not valid utf-16: line 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_with_its_name(tmp_path, raw, message):
    path = saved(tmp_path, raw)
    with pytest.raises(ValueError, match=message) as caught:
        load_corpus(path, 64)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        load_corpus(tmp_path / "absent.txt", 64)
    with pytest.raises(ValueError, match="not a regular file"):
        load_corpus(tmp_path, 64)


def test_the_shortest_text_is_split_whole_and_yields_windows(tmp_path):
    corpus = load_corpus(saved(tmp_path, TEXT[:90].encode()), 8)
    assert "".join(corpus.alphabet[token] for token in torch.cat([corpus.train, corpus.validation])) == TEXT[:90]
    assert len(corpus.validation) == 9
    windows = corpus.windows(2000, 8, torch.Generator().manual_seed(0))
    assert set(map(tuple, windows.tolist())) == set(map(tuple, corpus.train.unfold(0, 9, 1).tolist()))


def test_the_built_in_text_needs_no_file():
    assert len(load_corpus(None, 64).train) > 200_000
