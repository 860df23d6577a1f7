"""The training loop as the recorder and its collectors see it. Each framework's adapter has a subclass."""

from collections.abc import Callable, Container, Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradstore.errors import InvalidInputError
from gradstore.recording.options import Options
from gradstore.recording.run import NAMES_COVER_GRADIENTS, Rules, State
from gradstore.recording.surroundings import Surroundings
from gradstore.runs.ranks import Rank
from gradstore.values.names import patterns_of, select
from gradstore.values.tree import flatten


class UpdateInputs(NamedTuple):
    """The live arguments of an update. The update may overwrite them, so a collector must capture what it keeps."""

    state: State
    gradients: Mapping[str, Any]
    settings: Any


@dataclass
class Part:
    """The part of an update that the self-check replays."""

    inputs: UpdateInputs
    is_whole: bool = True
    entries: Container[str] | None = None
    """The entries of the optimizer's state that the replay must reproduce; None for all."""
    side_effect: Callable[[State], str | None] | None = None
    """Given the live state after the update, tells what else the update has changed."""

    def covers(self, entry: str) -> bool:
        return self.entries is None or entry in self.entries


class Watch:
    """Tells which of some named values may have changed, more quickly than their digests can. This one cannot tell."""

    def suspects(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values that may differ from those at the last call of `remember`."""
        return dict(values)

    def remember(self, values: Mapping[str, Any], suspects: Mapping[str, Any]) -> None:
        """`suspects` must include those that the method of that name would return."""


class Loop:
    """The training loop that is being recorded, and which parts of it to record.

    A NumPy or JAX loop is visible only through the arguments of its updates. An adapter that can also look at its
    loop between updates overrides `has_new_gradients` and the `read_` methods.
    """

    new_watch: Callable[[], Watch] = Watch
    has_new_gradients = False
    """Whether a backward pass has run since the last update."""
    is_known_inexact = False
    """Set once the user has been warned that replays of the update may differ."""

    def __init__(self, state: State, rules: Rules, options: Options, rank: Rank | None = None) -> None:
        if options.is_tape and rules.framework != "torch":
            raise InvalidInputError('codec="tape" is for PyTorch runs, and this one is not')
        self.rules, self.options, self.rank = rules, options, rank
        self.is_replica = bool(rank and rank.is_replica)
        weights = state["weights"]
        self._names = None if options.names is None else select(patterns_of(options.names), weights, "the model")
        self.is_fingerprint = options.fingerprint_predicate()
        self.keeps_only_fingerprints = options.keeps_only_fingerprints(self.selected(weights))
        self.is_partial = self.keeps_only_fingerprints or options.every > 1 or options.window > 0
        """Whether the options leave out so much that no step can be replayed."""
        self.hooks = ExitStack()
        """Whatever is hooked into the user's objects. Closing the recorder removes it."""
        self._first_step: int | None = None
        self._warned: set[Hashable] = set()

    def is_selected(self, name: str) -> bool:
        """Whether the option `names` includes this weight."""
        return self._names is None or name in self._names

    def selected(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        if self._names is None:
            return dict(tensors)
        return {name: each for name, each in tensors.items() if name in self._names}

    def gradients_to_record(self, gradients: Mapping[str, Any]) -> dict[str, Any]:
        return {} if self.is_replica else self.selected(gradients)

    def note_gradients(self, step: int, call: int, gradients: Mapping[str, Any]) -> None:
        """Warn of missing gradients, and make the run partial once the option `names` leaves one out."""
        if not gradients and not call:
            self.warn(
                f"no parameter has a gradient at step {step}; did zero_grad() come before step()? If the loop keeps "
                "its gradients elsewhere, say where with gradients=",
                key="no gradient",
            )
        if not self.is_partial and (left_out := [name for name in gradients if not self.is_selected(name)]):
            self.is_partial = True
            if self._first_step not in (None, step):
                self.warn(
                    f"{left_out[0]!r} is trained from step {step} on, but names= leaves it out, so the run now "
                    "restores only at its snapshots. Add it to names="
                )
        self._first_step = self._first_step or step

    def warn(self, message: str, key: Hashable = None) -> None:
        """Warn once for each `key`, which is the message by default."""
        if (key or message) not in self._warned:
            self._warned.add(key or message)
            self.options.warn(message)

    def described(self, value: Any, what: str, owner: object = None) -> Any:
        """`value` as a tree that can be stored. Warns if that has to leave something out."""
        objects = self.rules.objects(owner)
        description = objects.describe(value)
        self.warn_of_left_out(what, objects.left_out)
        return description

    def warn_of_left_out(self, what: str, types: list[str]) -> None:
        if types:
            self.warn(f"{what} holds a {types[0]}, which cannot be stored; a restore will leave that value as it is")

    def environment(self) -> dict[str, Any]:
        environment = {"framework": self.rules.framework, "machine": self.rules.machine(), **self.read_environment()}
        return environment | ({} if self._names is None else {NAMES_COVER_GRADIENTS: not self.is_partial})

    def read_state(self) -> State | None:
        return None

    def read_settings(self) -> Any:
        """The settings that the next update would use."""
        return None

    def read_environment(self) -> dict[str, Any]:
        """What a replay must know beyond `Rules.machine`."""
        return {}

    def read_random_state(self) -> dict[str, Any]:
        return self.rules.read_random_state()

    def calling_before_use(self, extra: object, callback: Callable[[], None]) -> AbstractContextManager[object]:
        """Within a `with` block, call `callback` before the next iteration changes this extra, if that can be seen."""
        return nullcontext()

    def runs_user_code(self, settings: Any) -> bool:
        """Whether this update may do anything, such as draw from a global random generator."""
        return True

    def updated_entries(self, inputs: UpdateInputs) -> set[str] | None:
        """The only entries of the optimizer's state that this update can change, apart from settings; or None."""
        return None

    # The remaining methods serve the self-check.

    def arrangement(self, settings: Any) -> Hashable:
        """A key for the optimizer and its groups. A new key restarts the schedule of checks; None means no check."""
        return ()

    def part_to_check(self, inputs: UpdateInputs, sample_bytes: int | None) -> Part | None:
        """A sample of the weights or, without `sample_bytes`, the first ones. None if no part fits `check_bytes`."""
        return Part(inputs) if bytes_in(inputs) <= self.options.check_bytes else None

    def surroundings(self) -> Surroundings:
        update: Any = self.rules.update
        objects = self.rules.objects(getattr(update, "__self__", update))
        objects.packages.add(getattr(update, "func", update).__module__.partition(".")[0])
        return Surroundings([update, type(update)], objects, [(self.rules, "update")])

    def trial_rules(self) -> AbstractContextManager[Rules]:
        """Rules for one replay that must not disturb training."""
        return nullcontext(self.rules)

    def likely_cause(self, settings: Any) -> str:
        """Why a replay of this update gives other bits."""
        return "The update depends on something other than its arguments; keep that in the state or the settings"


def bytes_in(value: Any) -> int:
    return sum(spec.nbytes for source in flatten(value).tensors for spec in source.form.arrays)
