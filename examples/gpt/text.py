"""The training text: read as people save it, and cut into characters."""

from __future__ import annotations

import codecs
import hashlib
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


@dataclass(frozen=True)
class Corpus:
    """A text as indices into its alphabet: nine tenths to train on, and the last tenth to validate on."""

    name: str
    digest: str
    alphabet: str
    train: Tensor
    validation: Tensor

    def windows(self, count: int, context: int, generator: torch.Generator) -> Tensor:
        """Random stretches of `context + 1` training tokens: all but the last are inputs, all but the first targets."""
        starts = torch.randint(len(self.train) - context, (count, 1), generator=generator)
        return self.train[starts + torch.arange(context + 1)]


def load_corpus(path: Path | None, context: int, encoding: str | None = None) -> Corpus:
    """The text at `path`, or else Python's own reference manual. Raises ValueError with one line for the user."""
    if path is None:
        name, text = "Python's reference manual", _python_manual()
    else:
        text, encoding = read_text(path, encoding)
        name = f"{path} ({encoding})"
    needed = 10 * (context + 1)
    if len(text) < needed:
        raise ValueError(
            f"{name} is too short: it has {len(text)} characters, and --context {context} needs {needed}. "
            "Give a longer text or a shorter context."
        )
    code_points, indices = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    tokens, cut = torch.from_numpy(indices), len(text) * 9 // 10
    digest = hashlib.sha256(text.encode()).hexdigest()
    return Corpus(name, digest, "".join(map(chr, code_points)), tokens[:cut], tokens[cut:])


def _python_manual() -> str:
    from pydoc_data.topics import topics

    # The topics quote each other; a paragraph that came twice would leak from the training text into validation.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The text and its encoding. The same text gives the same string, whichever system saved it."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file, which every rank could read. Give --data a text file.")
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path} can't be read: {error.strerror}. Give --data a text file.") from None
    given, encoding = encoding, encoding or _detect_encoding(raw)
    lenient = raw.decode(encoding, "replace").rstrip("\x1a")
    if len(_CONTROL_CODES.findall(lenient)) > len(lenient) / 100:
        raise ValueError(f"{path} is binary, not text. Unpack it, or save it as plain text.")
    if "\0" in lenient:
        line = lenient.count("\n", 0, lenient.index("\0")) + 1
        raise ValueError(f"{path} is binary or damaged: line {line} has a NUL byte. If it is text, remove that.")
    if not given and encoding == "windows-1252" and len(lenient.encode("ascii", "ignore")) < 0.7 * len(lenient):
        raise ValueError(f"{path} is neither Unicode nor Western European text. Name its encoding with --encoding.")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{path} is not valid {encoding}: line {line} has the byte 0x{raw[error.start]:02x}. "
            "Mend it, or name the encoding with --encoding."
        ) from None
    text = re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    if not text.strip():
        raise ValueError(f"{path} is empty. Give --data a file with text in it.")
    return unicodedata.normalize("NFC", text), encoding


def _detect_encoding(raw: bytes) -> str:
    for encoding, marks in _MARKED_ENCODINGS.items():
        if raw.startswith(marks):
            return encoding
    # Unmarked UTF-16 has a zero in the high byte of every space, line end and Latin letter.
    even_zeros, odd_zeros = raw[0::2].count(0), raw[1::2].count(0)
    if len(raw) % 2 == 0 and abs(even_zeros - odd_zeros) > len(raw) / 40:
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    # Windows-1252 forms a valid multi-byte sequence only by rare accident, so a file with many is damaged UTF-8.
    valid = raw.decode("utf-8", "ignore")
    invalid_bytes = len(raw) - len(valid.encode())
    multi_byte = len(valid) - len(valid.encode("ascii", "ignore"))
    return "windows-1252" if invalid_bytes > 20 * multi_byte else "utf-8"
