import codecs
import gzip
import random
import unicodedata
import warnings

import pytest
import torch

from examples.gpt.text import load_corpus, read_text

TEXT = "Café society — “naïve”, she said, and paid €5.\nThe second line is plain, and\tso is the third.\n" * 3
RUSSIAN = "Мороз и солнце; день чудесный!\n" * 3
POLISH = "Litwo! Ojczyzno moja! ty jesteś jak zdrowie; ile cię trzeba cenić, ten tylko się dowie, kto cię stracił.\n"
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n"
FRENCH = "Il était une fois une bergère, à côté d'une forêt où l'été durait très longtemps.\n" * 9
ENGLISH = "Now is the winter of our discontent made glorious summer by this sun of York.\n"

pytestmark = pytest.mark.filterwarnings("ignore:.* is read as cp1252")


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


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("lines", [9, 4000])
@pytest.mark.parametrize("word", ["naïve", "£5", "€5", "½", "œuvre", "Señor", "Åse", "“so”", "—", "…"])
def test_one_accent_at_the_end_of_a_plain_text(tmp_path, word, lines, encoding):
    text = f"{ENGLISH * lines}and {word} too.\n"
    assert read_text(saved(tmp_path, text.encode(encoding))) == (text, encoding)


@pytest.mark.parametrize(
    "text",
    [
        "∀x∈ℝ: ∑ᵢ xᵢ² ≥ 0\n" * 9,  # noqa: RUF001
        "┌──┬──┐\n│ab│cd│\n└──┴──┘\n" * 9,
        "ok 😀🎉🔥 !! ✨✨\n" * 9,
        "# -*- coding: latin-1 -*-\n" + TEXT,
        ENGLISH + "1 +AGE- 2 ~{<:Ky2;S{#,NpJ)l6HK!#~}\n",  # also valid as UTF-7 and as HZ
    ],
)
def test_valid_utf_8_is_never_taken_for_anything_else(tmp_path, text):
    assert read_text(saved(tmp_path, text.encode()))[0] == text


@pytest.mark.parametrize(
    ("text", "encoding"), [(RUSSIAN, "cp1251"), (RUSSIAN, "koi8-r"), (POLISH, "cp1250"), (JAPANESE, "cp932")]
)
def test_another_encoding_must_be_named(tmp_path, text, encoding):
    path = saved(tmp_path, text.encode(encoding))
    with pytest.raises(ValueError, match=f"may be {encoding}. Name its encoding with --encoding"):
        read_text(path)
    assert read_text(path, encoding) == (text, encoding)


def test_a_guess_of_windows_1252_shows_what_it_has_read(tmp_path):
    with pytest.warns(UserWarning, match='read as cp1252: "Il était une fois une be"'):
        assert read_text(saved(tmp_path, FRENCH.encode("cp1252"))) == (FRENCH, "cp1252")


@pytest.mark.parametrize("text", [TEXT, FRENCH, RUSSIAN, POLISH, JAPANESE, ENGLISH + "Café\n"])
def test_damaged_utf_8_never_passes_in_silence(tmp_path, text):
    path = saved(tmp_path, text.encode() + b"\xe9\n")
    with warnings.catch_warnings(), pytest.raises((ValueError, UserWarning), match="--encoding"):
        warnings.simplefilter("error")
        read_text(path)
    with pytest.raises(ValueError, match=f"not valid utf-8: line {len(text.splitlines()) + 1} has the byte 0xe9"):
        read_text(path, "utf-8")


def test_a_named_encoding_does_not_let_a_binary_file_in(tmp_path):
    with pytest.raises(ValueError, match="is binary"):
        read_text(saved(tmp_path, random.Random(0).randbytes(4096)), "latin-1")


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
        (TEXT.encode() + "é\n".encode("cp1252"), "--encoding utf-8 finds the damaged line"),
        (TEXT.encode("utf-8-sig") + b"\xe9\n", "--encoding utf-8 finds the damaged line"),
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
