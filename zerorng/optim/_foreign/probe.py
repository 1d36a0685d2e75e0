"""Finding the most sharded partition under which a class gives the updates that it gives in one process.

The class trains a small sample of the model, once as one process would and then as each of several ranks would. Numbers
can't show a branch that they did not take, so for "elements" its operators are read too, on the real shapes, which take
no memory on the meta device.
"""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from zerorng.optim import _packing
from zerorng.optim._foreign.instance import Maker, Others
from zerorng.optim._foreign.operators import Communicates, Operators
from zerorng.optim._foreign.sample import Model, Sample, real_shapes, small_sample
from zerorng.optim._foreign.trial import SCRIPT, Act, Moment, Share, Trial, cut_of, whole
from zerorng.optim._options import ELEMENTS, NONE, TENSORS
from zerorng.optim._param_groups import Group
from zerorng.rng import _generators

_TOLERANCE = {ELEMENTS: 1e-3, TENSORS: 1e-4}  # of a step's change of one tensor
_DEPENDS = (
    "its update of one parameter depends on the others, so its state can't be told apart by parameter (if it clips "
    "by a global norm, switch that off and pass max_grad_norm=)"
)
_SLICES = "slices of a tensor get other updates than the whole does"


class Finding(NamedTuple):
    """How a class is to be run."""

    partition: str
    reason: str  # Why it is not sharded further.
    others: Others = Others.WITHOUT_GRADIENT
    idles: bool = True  # Whether a rank that has no gradient must step all the same, to keep the class's counters.
    scalars: frozenset[str] = frozenset()  # Under "elements", the entries of the state that are not cut.
    keys: frozenset[str] = frozenset()  # Those of its parameters' state.
    written: frozenset[str] = frozenset()  # The keys that it changes in its groups.
    save_problem: str | None = None
    uses_closure: bool = False  # Whether it may do more with one than call it first.
    failure: BaseException | None = None  # What it raised on the sample.


class Unfit(Exception):
    """The reason why a partition would be wrong, or can't be shown to be right."""


def probe(
    makers: Sequence[Maker],
    groups: list[Group],
    candidates: Sequence[str],
    *,
    is_asked: bool,
    is_split: bool = False,
    earlier: Finding | None = None,
) -> Finding:
    """The first of `candidates` that is right. It raises `Unfit` if none is.

    A partition that the program has asked for must only not be seen to be wrong. Any other must leave no doubt.
    If some parameters are split over a tensor group, no update may depend on other parameters, even under "none".
    """
    sample = small_sample(groups)
    if not sample.values:
        return earlier or Finding(candidates[-1], "it has no parameter that can be trained")
    with _undisturbing():
        try:
            plain = _first_that_runs(makers, sample)
        except Unfit as unfit:
            if NONE not in candidates or is_split:
                raise
            is_understood = isinstance(unfit.__cause__, Communicates | None) or _runs_with_closure(makers, sample)
            return Finding(NONE, str(unfit), uses_closure=True, failure=None if is_understood else unfit.__cause__)
        if NONE in candidates and not is_split and plain.uses_closure():
            return Finding(NONE, "it uses the closure's loss, or calls it at other weights", uses_closure=True)
        reason = ""
        for partition in candidates:
            found = Finding(partition, reason, keys=plain.keys, written=plain.written, save_problem=plain.save_problem)
            try:
                if partition != NONE:
                    return _try(found, plain, groups, is_asked)
                if is_split:
                    _share_out(found._replace(partition=TENSORS), plain, is_asked=True)
                return found
            except Unfit as unfit:
                reason = str(unfit)
        raise Unfit(reason)


@contextlib.contextmanager
def _undisturbing() -> Iterator[None]:
    """Leave no trace, compile nothing, and see none of the caller's modes."""
    with (
        _generators.preserved(),
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        warnings.simplefilter("ignore")
        yield


class _Plain:
    """The run of one process, through all of the script that the class can get through."""

    def __init__(self, make: Maker, sample: Sample) -> None:
        self.make, self.sample, self.script = make, sample, list(SCRIPT)
        self.save_problem: str | None = None
        while not self._run():
            pass
        first, *later = self.moments
        pairs = [pair for moment in later for pair in zip(first.groups, moment.groups, strict=True)]
        self.written = frozenset(key for old, new in pairs for key in new if old.get(key) != new[key])
        self.has_counters = bool(self.written) or any(moment.settings != first.settings for moment in later)
        entries = [entry for param in self.trial.params if isinstance(entry := self.trial.entries.get(param), dict)]
        self.keys = frozenset(key for entry in entries for key in entry)
        self.has_extras = not self.trial.entries.keys() <= set(self.trial.params)
        self.save_problem = self.save_problem or self._try_saving()

    def _run(self) -> bool:
        """False if the script had to be shortened."""
        self.operators, self.draws, done = Operators(), False, 0
        try:
            self.trial = Trial(self.make, self.sample, whole, Others.WITHOUT_GRADIENT)
            self.moments = [self.trial.moment()]
            for act in self.script:
                before = _generators.torch_digest(), _generators.get_host_state()
                self.trial.act(act, self.operators)
                self.draws |= before != (_generators.torch_digest(), _generators.get_host_state())
                self.moments.append(self.trial.moment())
                if act not in (Act.YES, Act.NO) and not all(each.isfinite().all() for each in self.moments[-1].weights):
                    raise FloatingPointError("weights that are not finite")
                done += 1
                if self.draws and done == 1 and len(self.script) == len(SCRIPT):
                    self.script[:] = Act.STEP, Act.RESUME, Act.STEP  # Only its saving is left to find out about.
        except Communicates as sign:
            raise Unfit("it communicates with other processes by itself") from sign
        except Exception as error:
            optional = [at for at, act in enumerate(self.script[: done + 1]) if act is not Act.STEP]
            if (blamed := self.script[optional[-1]] if optional else None) is Act.RESUME:
                self.save_problem = f"loading its own state_dict() and stepping raises {error!r}"
            elif blamed in (Act.GAP, None):  # So loading was not to blame either.
                self.save_problem = None
            if not optional and done < 2:
                raise Unfit(f"on a sample of the parameters it raises {error!r}") from error
            del self.script[optional[-1] if optional else slice(done, None)]
            return False
        return True

    def uses_closure(self) -> bool:
        trial = Trial(self.make, self.sample, whole, Others.WITHOUT_GRADIENT)
        try:
            uses = [trial.step_with_closure() for _ in range(2)]
        except Exception:  # It takes none, most likely.
            return False
        is_alike = self.draws or all(map(torch.allclose, trial.moment().weights, self.moments[2].weights))
        return any(uses) and not (uses == [[True]] * 2 and is_alike)

    def _try_saving(self) -> str | None:
        try:
            saved = self.trial.call("state_dict")
            entries = saved.get("state", {})
        except Exception as error:
            self.has_extras = True
            return f"its state_dict() raises {error!r}"
        self.has_extras |= saved.keys() != {"state", "param_groups"} or any(type(key) is not int for key in entries)
        self.has_extras |= not all(isinstance(entry, dict) for entry in self.trial.entries.values())
        options = [value for group in self.trial.groups for value in group.values() if not _packing.is_code(value)]
        packages = _packing.packages_of(type(self.trial.instance.optimizer))
        name = _packing.first_unsavable(_packing.pack([entries, options], packages))
        return name and f"its state holds a {name}, which zerorng.save() can't store"


def _first_that_runs(makers: Sequence[Maker], sample: Sample) -> _Plain:
    reasons = []
    for make in makers:
        try:
            return _Plain(make, sample)
        except Unfit as unfit:
            reasons.append(unfit)
    no_maker = "it refers to the model's own parameters or to another optimizer, so it can't be tried on a sample"
    raise reasons[0] if reasons else Unfit(no_maker)


def _runs_with_closure(makers: Sequence[Maker], sample: Sample) -> bool:
    for make in makers:
        with contextlib.suppress(Exception):
            trial = Trial(make, sample, whole, Others.WITHOUT_GRADIENT)
            trial.step_with_closure()
            return True
    return False


def _try(found: Finding, plain: _Plain, groups: list[Group], is_asked: bool) -> Finding:
    if callable(getattr(plain.trial.instance.optimizer, "eval", None)):
        raise Unfit("it swaps the weights in train() and eval()")
    if found.partition == ELEMENTS:
        _require_elementwise(plain, groups, is_asked)
    found, trials = _share_out(found, plain, is_asked)
    if not is_asked:
        _require_quiet_methods(plain)
    return found._replace(scalars=_scalars(trials)) if found.partition == ELEMENTS else found


def _share_out(found: Finding, plain: _Plain, is_asked: bool) -> tuple[Finding, list[Trial]]:
    """The way in which ranks must show the class their shares, and their trials."""
    if plain.draws:
        raise Unfit("it draws random numbers, so its state can't be told apart by parameter")
    if plain.has_extras:
        raise Unfit("it keeps state that belongs to no one parameter")
    found = found._replace(idles=plain.has_counters)
    try:
        return found, _as_ranks(found, plain, is_asked)
    except Unfit as unfit:
        hiding = found._replace(others=Others.HIDDEN)
        try:
            return hiding, _as_ranks(hiding, plain, is_asked)
        except Unfit:
            raise unfit from None


def _as_ranks(found: Finding, plain: _Plain, is_asked: bool) -> list[Trial]:
    """Run the script on ranks that share the sample out between them, and compare each with one process."""
    shares: list[Share] = [lambda index, _: index % 2 == 0, lambda index, _: index % 2 == 1]
    if found.partition == ELEMENTS:
        shares = [lambda _, numel: numel > 1 and slice(cut_of(numel)), lambda _, numel: slice(cut_of(numel), None)]
    shares += [lambda index, _: False] * found.idles
    if not is_asked:  # A rank may have nothing in most groups.
        shares.append(lambda index, _: index == 0 and (found.partition == TENSORS or slice(None)))
    trials = []
    for share in shares:
        try:
            trials.append(trial := Trial(plain.make, plain.sample, share, found.others, idles=found.idles))
            for act, before, after in zip(plain.script, plain.moments, plain.moments[1:], strict=False):
                trial.act(act)
                _compare(trial, before, after, found.partition, is_asked)
        except Unfit:
            raise
        except Exception as error:
            part = "a flat slice" if found.partition == ELEMENTS else "some of the parameters"
            raise Unfit(f"on {part} it raises {error!r}") from error
    return trials


def _compare(trial: Trial, before: Moment, wanted: Moment, partition: str, is_asked: bool) -> None:
    got = trial.moment()
    for param, share, old, right, new in zip(
        trial.params, trial.shares, before.weights, wanted.weights, got.weights, strict=True
    ):
        if share is False:
            if trial.entries.get(param):
                raise Unfit("it keeps state for parameters that have no gradient")
            continue
        own = share if isinstance(share, slice) else slice(None)
        miss, change = (new - right)[own].nan_to_num(), (right - old)[own].nan_to_num()
        if not miss.norm() <= _TOLERANCE[partition] * change.norm() or (new.isnan() != right.isnan())[own].any():
            raise Unfit(_SLICES if partition == ELEMENTS else _DEPENDS)
        param.data.view(-1).copy_(right)  # So that rounding does not add up.
    if not trial.has_stepped_last and not torch.equal(before.weights[-1], wanted.weights[-1]):
        raise Unfit("it changes parameters that have no gradient")
    for own_group, group in zip(got.groups, wanted.groups, strict=True):
        if keys := [key for key in own_group | group if own_group.get(key) != group.get(key)]:
            raise Unfit(f"its groups' {keys[0]!r} depends on the parameters, and belongs to no one parameter")
    if names := [name for name in wanted.settings if got.settings.get(name) != wanted.settings[name] and not is_asked]:
        raise Unfit(f"its attribute {names[0]!r} depends on the parameters")


def _require_elementwise(plain: _Plain, groups: list[Group], is_asked: bool) -> None:
    kind = type(plain.trial.instance.optimizer)
    _require_harmless(plain.operators, is_asked)
    if not is_asked and kind.state_dict is not Optimizer.state_dict:
        raise Unfit("it saves its state in a form of its own")
    for options, models in real_shapes(groups):
        flat = _operators_on(plain.make, options, Model(models[0].like, (128,)), is_asked)
        for model in models:
            if flat is None or (real := _operators_on(plain.make, options, model, is_asked)) is None:
                continue
            _require_harmless(real, is_asked)
            if real.calls and real.calls != flat.calls:
                raise Unfit(f"it treats a tensor of shape {model.shape} otherwise than a flat slice of it")


def _require_harmless(operators: Operators, is_asked: bool) -> None:
    if name := operators.reduction or (None if is_asked else operators.unknown):
        raise Unfit(f"it calls {name} on whole tensors")


def _operators_on(make: Maker, options: Group, model: Model, is_asked: bool) -> Operators | None:
    operators, sample = Operators(), Sample([options], [[model]], torch.device("meta"))
    try:
        trial = Trial(make, sample, whole, Others.WITHOUT_GRADIENT)
        for act in (Act.STEP, Act.STEP):
            trial.act(act, operators)
    except Exception as error:
        if not is_asked:
            raise Unfit(f"it can't be followed on the real shapes without their values: {error!r}") from error
        _require_harmless(operators, is_asked)
        return None
    return operators


def _scalars(trials: list[Trial]) -> frozenset[str]:
    """The entries that are one value for a parameter. All others must have one for each element."""
    scalars = set()
    for trial in trials:
        for param, share in zip(trial.params, trial.shares, strict=True):
            numel = len(range(param.numel())[share]) if isinstance(share, slice) else 0
            for key, value in trial.entries.get(param, {}).items() if numel > 1 else ():
                if isinstance(value, int | float | None) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                    scalars.add(key)
                elif type(value) not in (torch.Tensor, torch.nn.Parameter) or value.shape != (numel,):
                    raise Unfit(f"its state {key!r} has neither one value nor one for each element")
    return frozenset(scalars)


def _require_quiet_methods(plain: _Plain) -> None:
    """A method that changes the weights, or answers from the state, needs all of the state."""
    for name in own_methods(kind := type(plain.trial.instance.optimizer)):
        if "grad" in names_in(kind, name):
            raise Unfit(f"its method {name}() works on the state and the gradient")
        trial = Trial(plain.make, plain.sample, whole, Others.WITHOUT_GRADIENT)
        for _ in range(3):
            trial.step()
        before = trial.moment().weights
        with contextlib.suppress(Exception):
            if trial.call(name) is not None:
                before = []
        if not before or not all(map(torch.equal, before, trial.moment().weights)):
            raise Unfit(f"its method {name}() works on the whole state")


def own_methods(kind: type) -> list[str]:
    """The public methods that torch's optimizers lack, that need no argument, and that name the state."""
    names = []
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if name[0] != "_" and not hasattr(Optimizer, name) and "state" in names_in(kind, name):
            with contextlib.suppress(TypeError):
                inspect.signature(function).bind(None)
                names.append(name)
    return names


def names_in(kind: type, method: str) -> frozenset[str]:
    """The attributes and globals that a method names, itself or through other methods that are not Optimizer's."""
    bases, names, due = [base for base in kind.__mro__ if base not in Optimizer.__mro__], {method}, [method]
    for name in due:
        functions = [inspect.unwrap(vars(base)[name]) for base in bases if inspect.isfunction(vars(base).get(name))]
        codes = [function.__code__ for function in functions if inspect.isfunction(function)]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            due += set(code.co_names) - names
            names.update(code.co_names)
    return frozenset(names)
