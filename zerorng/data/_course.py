"""Where in the data each step starts."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple


class Course(NamedTuple):
    """One sampler's way through its data set. A position counts samples from the first epoch's start, dropped ones too.

    Checkpoints carry courses, so that a resumed sampler can tell whether it goes on where the saved one stopped.
    """

    length: int
    label: str
    step_size: int
    drop_last: bool
    first_step: int = 0
    first_position: int = 0

    def position(self, step: int) -> int:
        """The position of the first sample of `step`."""
        steps = step - self.first_step
        if not self.drop_last:
            return self.first_position + steps * self.step_size
        epoch, index = divmod(self.first_position, self.length)
        steps_left = (self.length - index) // self.step_size
        if steps < steps_left:
            return self.first_position + steps * self.step_size
        epochs, steps = divmod(steps - steps_left, self.length // self.step_size)
        return (epoch + 1 + epochs) * self.length + steps * self.step_size

    def has_data_of(self, other: Course) -> bool:
        return (self.length, self.label) == (other.length, other.label)


def encode(courses: Iterable[Course]) -> str:
    return json.dumps(list(courses))


def decode(text: str) -> list[Course]:
    return [Course(*fields) for fields in json.loads(text or "[]")]
