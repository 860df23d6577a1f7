"""The parts that a recorded step is made from: the `Collector` interface, and the `Step` that collectors fill."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradstore.history.version import Version
from gradstore.recording.capture import Captured
from gradstore.recording.loop import Loop, UpdateInputs
from gradstore.recording.run import State
from gradstore.runs.attachments import numbered
from gradstore.tensorlogic.put import Attachment


@dataclass
class Step:
    """A version that is being assembled or waits to be written. It holds copies, never live tensors."""

    number: int
    call: int = 0
    """Counts the updates within the step, in a run with several optimizers."""
    gradients: Any = field(default_factory=dict)
    attachments: dict[str, Attachment] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    nbytes: int = 0
    closure_calls: list[Any] = field(default_factory=list)
    """What each call of the optimizer's closure returned, already captured."""
    finishers: list[Callable[["Step"], None]] = field(default_factory=list)
    """Functions that add results from a GPU. The writer thread calls them, so that training never waits for those."""
    taped: set[str] = field(default_factory=set)
    """The gradients that a tape can rebuild, so that their fingerprints suffice."""
    is_snapshot: bool = False
    breaks_replay: bool = False
    """Set when the state after this step cannot be computed from the previous step, so that it needs a snapshot."""
    is_lost: bool = False
    """Set when a collector has failed. The step is not written, and the next one gets a snapshot."""
    is_open: bool = True
    """True until the loop's iteration has ended, since logs and schedulers come after the update."""

    def attach(self, name: str, captured: Captured, **options: Any) -> None:
        self.attachments[name] = Attachment(captured.value, **options)
        self.nbytes += captured.nbytes

    def attach_to_call(self, name: str, captured: Captured, **options: Any) -> None:
        """Attach something that describes the current update, and not the whole step."""
        self.attach(numbered(name, self.call), captured, **options)


class Collector:
    """Adds one kind of data to recorded steps. A subclass overrides the moments that it needs.

    The recorder calls these methods in the training thread, in the order in which they are listed here. If a step has
    several updates, `before_update`, `after_update` and `record_state` are called for each.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def start(self, number: int, state: State, head: Version | None) -> None:
        """Recording begins after `number` updates. `head` is the stored version of that step, if there is one.

        With a `head`, `state` is what a restore of it gives, so that any difference from the live state is an edit.
        """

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
