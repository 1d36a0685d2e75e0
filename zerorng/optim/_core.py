"""All the mutable state of a sharded optimizer: how it is built, added to, loaded and closed.

It is an object apart from the optimizer because frameworks put proxies in front of that.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zerorng import _ops
from zerorng._compat.distributed import group_timeout
from zerorng._compat.tensors import local_tensor
from zerorng._errors import PeerError, RankMismatchError
from zerorng._messages import inform, warn
from zerorng._sharding import topology
from zerorng._sharding.exchange import Exchange, exchange_of, live_exchanges
from zerorng._sharding.members import PARTIAL, SPLIT, Member
from zerorng._sharding.peers import Peers
from zerorng._sharding.plan import Dealer
from zerorng._sharding.store import Follower, Store
from zerorng._sharding.weights import Weights
from zerorng.comm._bounded import Collectives
from zerorng.comm._channel import Channel, open_channel
from zerorng.comm._choice import choose_transport
from zerorng.comm._limits import default_chunk_bytes, parse_timeout
from zerorng.optim import _admission, _drift, _hyperparameters
from zerorng.optim._classes import sharding_of
from zerorng.optim._fused import Fused
from zerorng.optim._inner import Inner
from zerorng.optim._options import TENSORS, Options, check_group
from zerorng.optim._report import StepReport
from zerorng.optim._slices import Slices, StateDict, StateSlice
from zerorng.optim._takeover import take_over
from zerorng.rng import _hooks as rng_hooks

Group = dict[str, Any]
_BUILD = "building the optimizer"
_CLOSED = "This optimizer has been closed. Build a new one."
_has_warned_of_equal_masks = False


class Core:
    """Building one is collective. It changes no weight until all ranks have accepted their arguments."""

    def __init__(
        self,
        read_groups: Callable[[], list[Group]],
        optimizer_class: type,
        defaults: dict[str, Any],
        given: dict[str, Any],
        follower: Callable[[Core], Follower],
    ) -> None:
        self.last_step: StepReport | None = None
        self.steps = self.skips_in_a_row = 0
        self.is_closed = False
        self.groups: list[Group] = []
        refusal = timeout_s = None
        try:
            self.groups = read_groups()
            timeout_s = parse_timeout(given["timeout"])
        except (TypeError, ValueError) as error:
            refusal = error  # The other ranks must hear of it first.
        self._connect(given["process_group"], timeout_s)
        data = self.exchange.channel

        members: list[Member] = []
        with self.agreeing(_BUILD, members) as facts:
            if refusal is not None:
                raise refusal
            self.options = options = Options.parse(given)
            self.sharding = sharding_of(optimizer_class, options.partition, defaults)
            params = [param for group in self.groups for param in group["params"]]
            if not params:
                raise ValueError("The optimizer got no parameters. Pass model.parameters(), or groups that hold some.")
            device, whole = local_tensor(params[0]).device, self.sharding.partition == TENSORS
            self.chunk_bytes = options.max_chunk_bytes or default_chunk_bytes(device)
            self.class_name, self._dealer = optimizer_class.__name__, Dealer(data.size, whole_tensors=whole)
            self.inner = Inner(optimizer_class, defaults, whole)
            check_group({"lr": defaults.get("lr")}, "the optimizer's arguments", {})
            facts |= {"the class": self.class_name} | dataclasses.asdict(options)
            first_state = self._admit(self.groups, 0, [], members, facts)

        transport, reason = choose_transport(options.transport, data, device, self.chunk_bytes, self._timeout_s)
        self.transport_reason = reason
        inform(f"Transport: {transport.name}, because {reason}.")
        peers = Peers(device, data, self._model, self._tensor, transport, self.chunk_bytes, self._timeout_s)
        self.key = self.exchange.stores_made = self.exchange.stores_made + 1
        self.store = Store(str(self.key), self.exchange, peers, follower(self))
        self.members = self.store.members
        self.weights = Weights(self.members, device)
        self.slices = Slices(StateDict(dict), self.members, self.weights, self.sharding)
        rule = _ops.rule_for(optimizer_class)
        self.fused = None if rule is None else Fused(rule, self.members, self.weights, self.store.gradients, whole)
        self._enrol(members, first_state)
        self.exchange.stores[self.store.key] = self.store
        data.serve(self.key, self.slices, self._timeout_s)
        self._start_randomness()
        self.exchange.meet(_BUILD, timeout_s=self._timeout_s)  # Averages any gradients that the parameters came with.

    def add_group(self, append: Callable[[], None]) -> None:
        """Take on the group that `append` adds to `groups`, or remove it again if any rank refuses."""
        self.require_training()
        members: list[Member] = []
        dealer, count = copy.deepcopy(self._dealer), len(self.groups)
        try:
            with self.agreeing("optimizer.add_param_group()", members) as facts:
                append()
                first_state = self._admit(self.groups[count:], count, self.members, members, facts)
        except BaseException:
            del self.groups[count:]
            self._dealer = dealer
            self.inner.keep_first(len(self.groups), len(self.members))
            raise
        self._enrol(members, first_state)
        self.exchange.meet("optimizer.add_param_group()", timeout_s=self._timeout_s)

    @contextlib.contextmanager
    def agreeing(self, call: str, new_members: list[Member] | None = None) -> Iterator[dict[str, Any]]:
        """Run checks that may fail on some ranks only. Then all raise, as they do if the facts put here differ."""
        facts: dict[str, Any] = {}
        refusal: Exception | None = None
        try:
            yield facts
        except Exception as error:
            refusal = error
        problem = None if refusal is None else str(refusal)
        if new_members is not None:
            problem = self._problem_in_model(problem, new_members, call)
        try:
            self.exchange.meet(call, facts if problem is None else {"error": problem}, self._timeout_s)
        except ValueError:
            if refusal is None:
                raise
        if refusal is not None:
            raise refusal

    def describe_groups(self) -> list[Group]:
        """A copy of the groups, with numbers in place of parameters."""
        numbers = iter(range(len(self.members)))
        return [
            {
                key: [next(numbers) for _ in value] if key == "params" else copy.deepcopy(value)
                for key, value in group.items()
            }
            for group in self.groups
        ]

    def check_groups(self, saved: list[Group]) -> list[Group]:
        """The groups that loading `saved` would give. It raises if they don't fit, and changes nothing."""
        sizes, saved_sizes = ([len(group["params"]) for group in groups] for groups in (self.groups, saved))
        if sizes != saved_sizes:
            raise ValueError(
                f"The saved optimizer has groups of {saved_sizes} parameters, but this one has {sizes}. "
                "Build it with the same groups, and repeat any add_param_group() before loading."
            )
        # These describe how this process runs, and not the training that was saved.
        ours = ("params", "tensor_parallel", "fused", "foreach", "capturable")
        merged = []
        for number, (group, loaded) in enumerate(zip(self.groups, saved, strict=True)):
            if missing := [key for key in ("lr", "betas", "momentum", "eps") if key in group and key not in loaded]:
                raise ValueError(
                    f"Saved group {number} lacks {missing}, so it is not {self.class_name}'s. Use its class."
                )
            merged.append(group | {key: copy.deepcopy(value) for key, value in loaded.items() if key not in ours})
            if self.class_name == "AdamW" and "decoupled_weight_decay" in group:
                merged[-1]["decoupled_weight_decay"] = True
            check_group(merged[-1], f"saved group {number}", self.inner.defaults)
        return merged

    def install(self, groups: list[Group], parts: list[StateSlice]) -> None:
        """Replace the groups' values and this rank's state. All ranks must have agreed to."""
        with self.changing_state("loading the optimizer's state"):
            for group, values in zip(self.groups, groups, strict=True):
                group.update(values)
            if self.fused is not None:
                self.fused.forget()
            self.slices.replace(parts)
        self.skips_in_a_row = 0

    @contextlib.contextmanager
    def changing_state(self, what: str) -> Iterator[None]:
        """A stretch whose failure leaves the state half changed, so that it must never be used or saved."""
        try:
            with self.exchange.channel.all_or_fail(what), torch.inference_mode(False), torch.no_grad():
                yield
        except BaseException as error:
            self.slices.mark_changed(
                f"This optimizer failed during {what} with {error!r}, and is half updated. It will neither step nor "
                "save. Restart from the last checkpoint."
            )
            raise
        self.slices.mark_changed()

    def require_open(self) -> None:
        if self.is_closed:
            raise RuntimeError(_CLOSED)
        if self.slices.broken is not None:
            raise RuntimeError(self.slices.broken)

    def require_training(self) -> None:
        self.require_open()
        if self.store.retired is not None:
            raise RuntimeError(self.store.retired)

    def abandon(self) -> None:
        """Let go of the parameters without waiting. The state stays until the peers have let go too."""
        if not self.is_closed:
            self.store.retire(_CLOSED)
            self.exchange.channel.release(self.key)

    def close(self) -> None:
        """Wait until no peer can want this rank's state, then release everything."""
        if self.is_closed:
            return
        data = self.exchange.channel
        with contextlib.suppress(PeerError):
            self.exchange.meet("optimizer.close()", timeout_s=self._timeout_s)
        self.is_closed = True
        self.store.retire(_CLOSED)
        data.stop_serving(self.key)
        self.slices.state.clear()
        for channel in filter(None, dict.fromkeys([self._tensor, self._model, data])):
            with contextlib.suppress(PeerError):
                is_idle = not live_exchanges() and not channel.is_serving
                if not channel.reduce(is_idle, all, "optimizer.close()", self._timeout_s):
                    continue
            channel.close()
        del self.store, self.weights, self.fused, self.slices.weights

    def _connect(self, process_group: Any, timeout_s: float | None) -> None:
        params = [param for group in self.groups for param in group["params"]]
        marked = any(group.get("tensor_parallel") in (SPLIT, PARTIAL) for group in self.groups)
        self.topology = found = topology.resolve(params, marked, process_group, timeout_s)
        self._timeout_s = timeout_s or group_timeout(process_group).total_seconds()
        self.exchange: Exchange = exchange_of(open_channel(found.data, timeout_s=self._timeout_s), found.layout)

        def channel(ranks: tuple[int, ...]) -> Channel | None:
            return open_channel(ranks, "model", self._timeout_s) if len(ranks) > 1 else None

        self._model, self._tensor = channel(found.model), channel(found.tensor)

    def _admit(
        self, groups: list[Group], first: int, held: list[Member], members: list[Member], facts: dict[str, Any]
    ) -> dict[torch.Tensor, Any]:
        """Check new groups, fill `members` and `facts`, and return the state that they start with."""
        data = self.exchange.channel
        members += _admission.admit(groups, first, held, self._dealer, data.position)
        _admission.check_fit(members, self.chunk_bytes, data.size, self.sharding.partition == TENSORS)
        state = self.inner.add(groups, members)
        for number, group in enumerate(groups, first):
            check_group(group, f"group {number}", self.inner.defaults)
        facts |= _admission.describe(members) | _hyperparameters.describe(groups, self.inner.defaults)
        return state

    def _problem_in_model(self, problem: str | None, members: list[Member], call: str) -> str | None:
        """Spread a refusal over the model's ranks, and compare the tensor group's replicated weights."""

        def spread(found: str | None) -> str | None:
            return found if self._model is None else self._model.first(found, call, self._timeout_s)

        if (problem := spread(problem)) is not None:
            return problem
        if self._model is not None:
            shared = {
                name: getattr(self.options, name) for name in ("max_grad_norm", "nonfinite", "check_every", "seed")
            }
            try:
                self._model.require_equal(shared, call, "Give every part of the model the same.", self._timeout_s)
            except RankMismatchError as error:
                return str(error)
        # Only the first replica's weights count: they are about to replace the others'.
        if self._tensor is not None and self.exchange.channel.position == 0:
            problem = _drift.tensor_group_problem(members, self._tensor, self._timeout_s)
        return spread(problem)

    def _enrol(self, members: list[Member], first_state: dict[torch.Tensor, Any]) -> None:
        take_over([member.param for member in members], self.store)
        with self.changing_state("the copy of the first replica's weights"):
            collectives = Collectives(self.exchange.channel, self.chunk_bytes, self._timeout_s)
            collectives.broadcast([member.param for member in members], 0)
            self.store.add(members)
            self.weights.grow()
            if self.fused is not None:
                self.fused.grow()
            self.slices.state.update(first_state)

    def _start_randomness(self) -> None:
        global _has_warned_of_equal_masks
        rng_hooks.optimizer_built(self.options.seed, self.topology.layout)
        data = self.exchange.channel
        state = None if rng_hooks.is_seeded() else rng_hooks.fingerprint()
        groups = data.distinct(state, _BUILD, self._timeout_s)
        if any(value and count > 1 for value, _, count in groups) and not _has_warned_of_equal_masks:
            _has_warned_of_equal_masks = True
            warn(
                "Replicas hold equal random states, so their dropout masks will be equal. Call "
                "zerorng.init(seed=...) before building the model, or pass seed= to the optimizer."
            )
