"""A run's folder, with the checkpoint that the run can go on from."""

from __future__ import annotations

import hashlib
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import zerorng
from examples.gpt.options import OPTIONAL_SETTINGS, SETTINGS
from examples.gpt.text import Corpus


class RunFolder:
    """Holds `checkpoints/unfinished`, from which a run resumes, until `checkpoints/final` takes its place."""

    def __init__(self, options: Namespace, corpus: Corpus) -> None:
        self.settings = {name: getattr(options, name) for name in SETTINGS} | {"data": corpus.digest[:16]}
        given = vars(options)
        self.settings |= {name: given[name] for name, usual in OPTIONAL_SETTINGS.items() if given[name] != usual}
        digest = hashlib.sha256(json.dumps(self.settings).encode()).hexdigest()
        self.path: Path = options.out or Path("runs", f"gpt-{digest[:8]}")
        self._unfinished = self.path / "checkpoints" / "unfinished"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"The folder {self.path} can't be made: {error.strerror}. Give another --out.") from None

    def resume(self, state: dict[str, Any]) -> list[float]:
        """Load the checkpoint into `state` if there is one, and return the losses so far."""
        if zerorng.latest_checkpoint(self._unfinished) is None:
            return []
        saved = zerorng.load(self._unfinished, **state)
        settings = OPTIONAL_SETTINGS | self.settings
        for name, value in (OPTIONAL_SETTINGS | saved["settings"]).items():
            if value != settings[name]:
                raise ValueError(
                    f"{self.path} holds an unfinished run with --{name.replace('_', '-')} {value}, "
                    f"not {settings[name]}. Repeat its flags to resume it, or give another --out."
                )
        return saved["losses"]

    def save_checkpoint(self, state: dict[str, Any], losses: list[float]) -> None:
        zerorng.save(self._unfinished, **state, losses=losses, settings=self.settings)

    def finish(self, state: dict[str, Any], losses: list[float]) -> None:
        zerorng.save(self._unfinished.with_name("final"), **state, losses=losses, settings=self.settings)
        zerorng.prune_checkpoints(self._unfinished.parent, keep=1)
