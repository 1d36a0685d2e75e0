"""Checking what ranks give an optimizer, so that all accept it or all raise. Nothing here changes a weight."""

import contextlib
from dataclasses import asdict, dataclass
from typing import Any

from zerorng._engine.engine import Engine
from zerorng._errors import RankMismatchError
from zerorng._grads.comms import Channels
from zerorng._grads.params import ParamTable
from zerorng._protocol.requests import Barrier
from zerorng.comm._control.differences import all_or_none
from zerorng.optim import _drift, _param_groups, _validation
from zerorng.optim._matching import match_parameters
from zerorng.optim._model import Model
from zerorng.optim._options import Options
from zerorng.optim._param_groups import Group, check_group
from zerorng.optim._state import Entries
from zerorng.optim._updaters.foreign import ClassUpdater

_OF_THE_WHOLE_MODEL = ("max_grad_norm", "nonfinite", "check_every", "seed")


@dataclass(frozen=True)
class Admission:
    """The votes of one collective `call`, among the ranks of all replicas."""

    call: str
    engine: Engine
    channels: Channels

    def vote(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        """A block of checks. All ranks raise if one does, or if replicas put different facts in its dict."""
        return all_or_none(self._compare)

    def require_same(self, options: Options) -> None:
        """Raise if replicas differ in an option, or the parts of one replica in an option that concerns them all."""
        with self.vote() as facts:
            facts |= asdict(options)
            if (model := self.channels.model) is not None:
                shared = {name: facts[name] for name in _OF_THE_WHOLE_MODEL}
                model.require_equal(shared, self.call, "Give every part of the model the same.")

    def match(self, groups: list[Group], models: list[Model]) -> None:
        """Put the groups' parameters in one order on all ranks, with the help of the models that they are in."""
        names = {key: name for model in reversed(models) for key, name in model.names().items()}
        problem = match_parameters(groups, names, self.channels)
        if problem := self.channels.first_in_model(self.channels.data.first(problem, self.call), self.call):
            raise RankMismatchError(problem)

    def admit(
        self, groups: list[Group], first: int, earlier: ParamTable, updater: ClassUpdater, limit: int, model: Model
    ) -> tuple[ParamTable, Entries]:
        """Check groups from number `first` on. Returns their parameters, and those' first state."""
        data, tensor, whole = self.channels.data, self.channels.tensor, updater.format.whole_tensors
        with self.vote() as facts:
            new = _validation.shard_params(groups, first, earlier, data, updater.format, model.names())
            _validation.check_fit(new, limit, data.size, whole)
            first_entries = updater.add(groups, new)
            for number, group in enumerate(groups, first):
                check_group(group, f"group {number}", updater.defaults)
                if problem := updater.format.group_problem(group, f"group {number}", updater.defaults):
                    raise ValueError(problem)
            facts |= _validation.describe(new) | _param_groups.hyperparameters(groups, updater.defaults)
        if tensor is not None:
            # Only the first replica's weights count: they are about to replace the others'.
            problem = _drift.tensor_group_problem(new, tensor) if data.group_rank == 0 else None
            self._compare({} if problem is None else {"error": problem})
        return new, first_entries

    def _compare(self, facts: dict[str, Any]) -> None:
        problem = self.channels.first_in_model(facts.get("error"), self.call)
        self.engine.barrier(Barrier(self.call, facts if problem is None else {"error": problem}), self.channels.data)
