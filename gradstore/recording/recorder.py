"""Turn the updates of a training loop into versions."""

import atexit
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from gradstore.errors import InvalidInputError
from gradstore.history.refs import check_name
from gradstore.history.version import Version
from gradstore.recording import extras, run
from gradstore.recording.capture import Captured, capture, fingerprints
from gradstore.recording.changes import Changes
from gradstore.recording.logs import Logs
from gradstore.recording.options import Options
from gradstore.recording.resuming import starting_point
from gradstore.recording.run import Rules, State
from gradstore.recording.weight_digests import read_weight_digests
from gradstore.recording.writer import Queue, Step, Writer
from gradstore.runs.attachments import RANK
from gradstore.runs.ranks import Rank
from gradstore.store import Store
from gradstore.values.names import patterns_of, select


class Recorder:
    """Records a run until it is closed. An adapter calls `_begin` before each update and `_end` after it.

    A step is handed to the writer only after the next one, since logs and schedulers come after the update.
    """

    def __init__(
        self, store: Store, ref: str, state: State, rules: Rules, options: Options, rank: Rank | None = None
    ) -> None:
        run.check_store(store)
        check_name(ref)
        self.ref = rank.ref(ref) if rank else ref
        """The ref that this process writes."""
        check_name(self.ref)
        self._is_replica = bool(rank and rank.is_replica)
        self._options, self._rules, self._extras = options, rules, extras.named_extras(options.extra)
        chosen = None if options.names is None else select(patterns_of(options.names), state["weights"], "the model")
        self._changes = Changes(chosen, rules.measure)
        self._side_codec = "fingerprint" if options.is_partial else "lossless"  # for what only a replay would need
        self._queue = Queue(options.queue_bytes)
        self._writer = Writer(store, ref, self.ref.removeprefix(ref), options.codec, options.window)
        self._current: Step | None = None  # between `_begin` and `_end`
        self._latest: Step | None = None  # ended, but still open to logs
        self._sealed: Step | None = None  # complete, but not yet sent
        self._has_gap = False
        self._early: dict[str, Captured] = {}
        self._logs = Logs()
        self._last_environment: dict[str, Any] | None = None
        self._process: int | None = os.getpid()
        head, start = starting_point(store, ref, state, rules, options, rank)
        # Ranks that disagree on the step would give one number to different updates.
        self._rank = rank and replace(rank, launch=f"{rank.launch}@{start}")
        self.step = start
        """The number of updates so far."""
        self._start(store, head, state)
        atexit.register(self._close)

    def _start(self, store: Store, head: Version | None, state: State) -> None:
        if head:
            snapshot = run.latest_with(store, head, run.SNAPSHOT)
            self._writer.head, self._writer.snapshot = head.cid, snapshot.cid if snapshot else None
        if head and head.step == self.step:
            self._changes.resume(state, read_weight_digests(head))
        else:
            self._latest = Step(self.step)
            self._describe(self._latest, state, snapshot=True)
            self.flush()

    def log(self, step: int | None = None, **values: Any) -> None:
        """Add to a step's meta: the coming step's once its backward pass has run, and otherwise the last one's."""
        self._check_open()
        self._logs.add(values, step, self.step, self._is_update_near())

    def end_step(self) -> None:
        """Say that the loop's iteration ends here, so that the next starts from the extras and generators of now."""
        self._check_open()
        self._logs.close_step()
        if self._is_snapshot():  # another step stays in hand, since it may turn out to be the last
            self._finish(with_resume=True)

    def flush(self) -> None:
        """End the iteration, and wait until all steps so far are on disk. Training can be resumed from this one."""
        self._check_open()
        self._finish(with_resume=self._is_snapshot() or not self._is_update_near())
        self._queue.flush()

    def dump(self) -> str:
        """Store the gradients that `window=` holds, and return the ref that they are under."""
        self._check_open()
        self._finish(with_resume=self._is_snapshot())
        self._queue.flush()
        return self._writer.dump()

    def _finish(self, with_resume: bool) -> None:
        if not self._is_update_near():
            self._early = {}
        self._seal(with_resume)
        self._send()

    def close(self) -> None:
        """Detach and flush; harmless to repeat."""
        self._close(cleanly=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _traceback: object) -> None:
        try:
            self._close(cleanly=error is None)
        except Exception as failure:
            if error is None:
                raise
            if failure is not error:
                error.add_note(f"gradstore could not write the last steps either: {failure}")

    def _close(self, cleanly: bool = False) -> None:
        if self._process != os.getpid():  # closed, or inherited by a forked worker
            return
        self._process = None
        atexit.unregister(self._close)
        self._detach()
        # An exception may have come between the update and the scheduler. Once the next backward pass has run
        # it did not; but by then the generators have moved on, and only a snapshot's step has kept theirs.
        try:
            self._seal(with_resume=self._is_snapshot() if self._is_update_near() else cleanly)
        finally:
            self._send()
            self._queue.flush()

    def _begin(self, state: State, gradients: Mapping[str, Any], settings: Any) -> None:
        self._check_open()
        self._queue.check()
        number = self.step + 1
        if not gradients:
            warnings.warn(
                f"no parameter has a gradient at step {number}; did zero_grad() come before step()?", stacklevel=5
            )
        is_recorded = self._is_recorded(number)
        # To keep an edited weight's values, training must wait until its device has said which were edited.
        keeps_edits = is_recorded and not self._options.is_partial and not self._is_replica
        edits = self._changes.edits(state) if keeps_edits or self._is_snapshot() else {}
        self._seal(with_resume=self._is_snapshot(), edits=edits)
        self._current = None
        if is_recorded:
            copied = self._capture_gradients(self._kept(gradients))
            self._current = Step(number, copied.value, nbytes=copied.nbytes)
            self._settings = capture(settings, "the settings").value
            if not keeps_edits:
                self._current.finishers.append(partial(_attach_edits, self._changes.fingerprint_edits(state)))
            elif edits:
                self._current.attach(run.EDITS, capture(edits, "the weights"), chained=True)

    def _end(self, state: State, closure: list[Any] | None = None, is_break: bool = False) -> None:
        """`closure` is what further calls of a closure gave, already captured."""
        self.step += 1
        step, meta = self._current, self._logs.open_step()  # for a step that `every=` leaves out, logs are dropped
        self._current, is_break, self._has_gap = None, is_break or self._has_gap, True
        if step:
            meta |= step.meta
            step.meta = meta
            whole = self._options.names is None and not self._is_replica
            settings = {"given": self._settings, "whole": whole, "closure": closure or []}
            codec = {"closure/*/gradients/*": self._side_codec}
            step.attach(run.SETTINGS, Captured(settings, step.nbytes * len(closure or [])), codec=codec, chained=True)
            # No replay leads across a gap, or a change that was made to the optimizer's state from outside.
            snapshot = self.step % self._options.snapshot_every == 0 or (is_break and not self._options.is_partial)
            self._describe(step, state, snapshot)
        else:
            self._changes.forget()
        self._latest, self._has_gap = step, False  # only now, or an exception would leave half a step to be written
        self._send()

    def _describe(self, step: Step, state: State, snapshot: bool) -> None:
        """Attach what there is to say of the state after the step."""
        marks, changed_buffers = self._changes.note(state, snapshot)
        step.attach(run.WEIGHT_DIGESTS, Captured(marks, 0), chained=True)
        if not self._options.is_partial and state["buffers"] and (changed := changed_buffers()):
            step.attach(run.BUFFERS, capture({name: state["buffers"][name] for name in changed}, "the buffers"))
        environment = {"framework": self._rules.framework, "machine": self._rules.machine(), **self._environment()}
        if snapshot or environment != self._last_environment:
            step.attach(run.ENVIRONMENT, capture(environment, "the environment"))
        self._last_environment, self._early = environment, {}
        if rank := self._rank_now():
            step.attach(RANK, Captured(rank.pack(), 0))
        if snapshot:
            own = state | {"weights": {}, "optimizer": None} if self._is_replica else state
            step.attach(run.SNAPSHOT, capture(own, "the state"))
            self._early = self._capture_extras(late=False)

    def _seal(self, with_resume: bool, edits: Mapping[str, Any] | None = None) -> None:
        self._send()
        step, self._latest = self._latest, None
        self._sealed = step  # first, so that it is written even if an extra fails
        if step:
            self._logs.close_step()
        if step and with_resume:
            parts = (self._early or self._capture_extras(late=False)) | self._capture_extras(late=True)
            parts["settings"] = capture(self._next_settings(), "the settings")
            parts["edits"] = capture(self._edits_now() if edits is None else edits, "the weights")
            resume = {name: part.value for name, part in parts.items()}
            step.attach(run.RESUME, Captured(resume, sum(part.nbytes for part in parts.values())))
        self._early = {}

    def _send(self) -> None:
        """Not before the update is over: the writer would fight the hooks for the GIL."""
        if step := self._sealed:
            self._queue.add(step.nbytes, partial(self._writer.write, step))
            self._sealed = None  # only now, since a Ctrl-C may come while training waits for room

    def _capture_extras(self, late: bool) -> dict[str, Captured]:
        chosen = {name: each for name, each in self._extras.items() if extras.follows_update(each) == late}
        states = {f"extra:{name}": capture(each.state_dict(), f"the extra {name!r}") for name, each in chosen.items()}
        return states if late else states | {"random": capture(self._random_state(), "the generators' state")}

    def _capture_gradients(self, gradients: Mapping[str, Any]) -> Captured:
        if self._options.codec == "fingerprint":
            return fingerprints(gradients, "the gradients", self._rules.measure)
        return capture(gradients, "the gradients")

    def _kept(self, gradients: Mapping[str, Any]) -> dict[str, Any]:
        return {} if self._is_replica else self._changes.only_chosen(gradients)

    def _is_recorded(self, step: int) -> bool:
        return step % self._options.every == 0 or step % self._options.snapshot_every == 0

    def _is_snapshot(self) -> bool:
        return self._latest is not None and run.SNAPSHOT in self._latest.attachments

    def _check_open(self) -> None:
        if self._process is None:
            raise InvalidInputError("the recorder is closed")

    # What an adapter may know better:

    def _environment(self) -> dict[str, Any]:
        return {}

    def _rank_now(self) -> Rank | None:
        return self._rank

    def _random_state(self) -> dict[str, Any]:
        return extras.random_state()

    def _next_settings(self) -> Any:
        return None

    def _edits_now(self) -> dict[str, Any]:
        return {}

    def _is_update_near(self) -> bool:
        """Whether the coming step's gradients have been computed."""
        return False

    def _detach(self) -> None:
        pass


def _attach_edits(find_edits: Callable[[], dict[str, Any]], step: Step) -> None:
    if edits := find_edits():
        step.attach(run.EDITS, Captured(edits, 0), codec="fingerprint", chained=True)
