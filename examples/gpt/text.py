"""The training text: read as people save it, and cut into characters."""

from __future__ import annotations

import hashlib
import re
import unicodedata
import warnings
from dataclasses import dataclass
from pathlib import Path

import chardet
import numpy as np
import torch
from torch import Tensor

_READ_UNASKED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# A guess among these is too often wrong to train on. chardet may name them so that it doesn't call them cp1252.
_ONLY_SUGGESTED = (
    *("cp1250", "iso8859-2", "cp1251", "koi8-r", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949"),
)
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
    encoding = encoding or _guess_encoding(path, raw)
    lenient = raw.decode(encoding, "replace").rstrip("\x1a")
    if len(_CONTROL_CODES.findall(lenient)) > len(lenient) / 100:
        raise ValueError(f"{path} is binary, not text. Unpack it, or save it as plain text.")
    if "\0" in lenient:
        line = lenient.count("\n", 0, lenient.index("\0")) + 1
        raise ValueError(f"{path} is binary or damaged: line {line} has a NUL byte. If it is text, remove that.")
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


def _guess_encoding(path: Path, raw: bytes) -> str:
    guess = chardet.detect(
        raw,
        max_bytes=len(raw) + 1,
        include_encodings=_READ_UNASKED + _ONLY_SUGGESTED,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    if guess is None:
        raise ValueError(f"{path} is binary or damaged. Unpack it or, if it is text, give --encoding.")
    if guess not in _READ_UNASKED:
        raise ValueError(
            f"{path} is neither valid Unicode nor Western European text, and may be {guess}. Name its encoding with "
            "--encoding. If it should be UTF-8, --encoding utf-8 finds the damaged line."
        )
    if guess == "cp1252":  # Nearly any bytes are valid in it, so show what they have become.
        sample = re.search(rb"[ -~]{0,20}[\x80-\xff][ -\xff]{0,20}|$", raw)[0].decode(guess, "replace")
        warnings.warn(
            f'{path} is not valid Unicode, and is read as cp1252: "{sample}". If that is garbled, give --encoding.',
            stacklevel=2,
        )
    return guess
