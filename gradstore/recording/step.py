"""The parts that a recorded step is made from: the training `Loop`, the `Collector` interface and the `Step` itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradstore.history.version import Version
from gradstore.recording import extras
from gradstore.recording.capture import Captured
from gradstore.recording.options import Options
from gradstore.recording.run import Rules, State
from gradstore.runs.ranks import Rank
from gradstore.tensorlogic.put import Attachment
from gradstore.values.names import patterns_of, select


@dataclass
class Step:
    """A version that is being assembled or waits to be written. It holds copies, never live tensors."""

    number: int
    gradients: Any = field(default_factory=dict)
    attachments: dict[str, Attachment] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    nbytes: int = 0
    closure_calls: list[Any] = field(default_factory=list)
    """What each call of the optimizer's closure returned, already captured."""
    finishers: list[Callable[["Step"], None]] = field(default_factory=list)
    """Functions that add results from a GPU. The writer thread calls them, so that training never waits for those."""
    is_snapshot: bool = False
    breaks_replay: bool = False
    """Set when the state after this step cannot be computed from the previous step, so that it needs a snapshot."""
    is_open: bool = True
    """True until the loop's iteration has ended, since logs and schedulers come after the update."""

    def attach(self, name: str, captured: Captured, **options: Any) -> None:
        self.attachments[name] = Attachment(captured.value, **options)
        self.nbytes += captured.nbytes


class UpdateInputs(NamedTuple):
    """The live arguments of an update. The update may overwrite them, so a collector must capture what it keeps."""

    state: State
    gradients: Mapping[str, Any]
    settings: Any


class Loop:
    """The training loop that is being recorded, and which parts of it to record.

    A NumPy or JAX loop is visible only through the arguments of its updates. An adapter that can also look at its
    loop between updates overrides `has_new_gradients` and the four `read_` methods.
    """

    has_new_gradients = False
    """Whether a backward pass has run since the last update."""

    def __init__(self, state: State, rules: Rules, options: Options, rank: Rank | None = None) -> None:
        self.rules, self.options, self.rank = rules, options, rank
        self.is_replica = bool(rank and rank.is_replica)
        weights = state["weights"]
        self._names = None if options.names is None else select(patterns_of(options.names), weights, "the model")
        self.is_fingerprint = options.fingerprint_predicate()
        only_fingerprints = options.keeps_only_fingerprints(self.selected(weights))
        self.is_partial = only_fingerprints or options.names is not None or options.every > 1 or options.window > 0
        """Whether the options leave out so much that no step can be replayed."""

    def is_selected(self, name: str) -> bool:
        """Whether the option `names` includes this weight."""
        return self._names is None or name in self._names

    def selected(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in tensors.items() if self._names is None or name in self._names}

    def gradients_to_record(self, gradients: Mapping[str, Any]) -> dict[str, Any]:
        return {} if self.is_replica else self.selected(gradients)

    def read_state(self) -> State | None:
        return None

    def read_settings(self) -> Any:
        """The settings that the next update would use."""
        return None

    def read_environment(self) -> dict[str, Any]:
        """What a replay must know beyond `Rules.machine`."""
        return {}

    def read_random_state(self) -> dict[str, Any]:
        return extras.random_state()


class Collector:
    """Adds one kind of data to recorded steps. A subclass overrides the moments that it needs.

    The recorder calls these methods in the training thread, in the order in which they are listed here.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def start(self, number: int, state: State, head: Version | None) -> None:
        """Recording begins after `number` updates. `head` is the stored version of that step, if there is one."""

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        """The gradients are ready, and the update has not yet changed anything."""

    def after_update(self, step: Step) -> None:
        """The update has been applied. This is the last moment at which `step.breaks_replay` may be set."""

    def record_state(self, step: Step, state: State) -> None:
        """Describe the state after the update. Also called for the first version of a run, which has no update."""

    def at_resume_point(self, step: Step, state: State | None, is_explicit: bool) -> None:
        """The iteration has ended, and it must be possible to resume training from this step.

        `state` is what the next update starts from, if that is known. `is_explicit` is true if the user ended the
        iteration with `end_step()`, `flush()` or `dump()`.
        """

    def after_unrecorded_update(self) -> None:
        """Called instead of the four methods above for an update that the option `every` leaves out."""
