"""A run's folder, and stopping so that the run can go on from it."""

from __future__ import annotations

import hashlib
import json
import shutil
import signal
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

import zerorng
from examples.gpt.options import SETTINGS
from examples.gpt.report import summed_over_ranks
from examples.gpt.text import Corpus


class RunFolder:
    """Holds `checkpoint` while the run is unfinished, and `final` afterwards. Only an unfinished run is resumed."""

    def __init__(self, options: Namespace, corpus: Corpus) -> None:
        self.settings = {name: getattr(options, name) for name in SETTINGS} | {"data": corpus.digest[:16]}
        digest = hashlib.sha256(json.dumps(self.settings).encode()).hexdigest()
        self.path: Path = options.out or Path("runs", f"gpt-{digest[:8]}")
        self.checkpoint = self.path / "checkpoint"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"The folder {self.path} can't be made: {error.strerror}. Give another --out.") from None

    def resume(self, state: dict[str, Any]) -> list[float]:
        """Load the checkpoint into `state` if there is one, and return the losses so far."""
        if not self.checkpoint.exists():
            return []
        saved = zerorng.load(self.checkpoint, **state)
        for name, value in saved["settings"].items():
            if value != self.settings[name]:
                raise ValueError(
                    f"{self.path} holds an unfinished run with --{name.replace('_', '-')} {value}, "
                    f"not {self.settings[name]}. Repeat its flags to resume it, or give another --out."
                )
        return saved["losses"]

    def save_checkpoint(self, state: dict[str, Any], losses: list[float]) -> None:
        zerorng.save(self.checkpoint, **state, losses=losses, settings=self.settings)

    def finish(self, state: dict[str, Any], losses: list[float], is_main: bool) -> None:
        zerorng.save(self.path / "final", **state, losses=losses, settings=self.settings)
        if is_main and self.checkpoint.exists():  # Renamed first, so that a kill never leaves half of it to load.
            shutil.rmtree(stale := self.path / "checkpoint.stale", ignore_errors=True)
            shutil.rmtree(self.checkpoint.rename(stale))


class StopRequest:
    """Notes SIGTERM. Ranks get it at different moments, or only one gets it, so they vote after each step."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_asked = device, False

    def __enter__(self) -> StopRequest:
        self._outer_handler = signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._outer_handler)

    def _note(self, *_: object) -> None:
        self._is_asked = True

    def agreed(self) -> bool:
        """Whether any rank has been asked to stop. All ranks get the same answer."""
        return bool(summed_over_ranks(torch.tensor(int(self._is_asked), device=self._device)))
