"""Turn the updates of a training loop into versions.

Each step goes through the same sequence. The recorder calls every collector at each moment, and knows none by name.

    _before_update    end the previous iteration; `before_update`
    (the framework applies the update)
    _after_update     `after_update`; `record_state`; queue the previous step for the writer thread
    (the loop logs values and steps its scheduler)
    _end_iteration    `at_resume_point`, if training must be resumable from this step

With several optimizers the first three lines repeat for each of their updates, on the same step.
"""

import atexit
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.history.meta import decode_meta, encode_meta
from gradstore.history.refs import check_name
from gradstore.recording.budget import Sizes
from gradstore.recording.capture import PendingNumber
from gradstore.recording.loop import Loop, UpdateInputs
from gradstore.recording.resuming import starting_point
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.recording.writer import Queue, Writer
from gradstore.runtime import sigterm
from gradstore.store import Store, before_close, context_of

MAX_LOGGED_VALUES = 4096
"""The largest array that `log` turns into a list."""


class Recorder:
    """Records a run until it is closed. A framework's adapter calls `_before_update` and `_after_update`."""

    def __init__(self, store: Store, ref: str, state: State, loop: Loop, collectors: list[Collector]) -> None:
        context_of(store)  # raises if `store` is not a Store
        check_name(ref)
        self.ref = loop.rank.ref(ref) if loop.rank else ref
        """The ref that this process writes."""
        check_name(self.ref)
        self._loop, self._collectors = loop, collectors
        self._hooks = loop.hooks
        self._logs = _Logs()
        self._unqueued: deque[Step] = deque()  # oldest first; only the last can be open
        self._process_id: int | None = os.getpid()
        start, head, restored = starting_point(store, ref, state, loop)
        self.step = start
        """The number of steps so far."""
        self._queue = Queue(loop.options.queue_bytes, loop.options.queue_seconds)
        self._writer = Writer(store, ref, loop, head, lambda: Sizes.of(state, self._trained_names(state), loop))
        self._current = Step(start)

        stored = head if head and head.step == start else None
        self._has_lost_step = bool(stored and not restored and not loop.is_replica)  # no replay leads to the next step
        for collector in collectors:
            collector.start(start, restored or state, stored)
        if not stored:
            first = Step(start, is_snapshot=True)
            for collector in collectors:
                collector.record_state(first, state)
            self._unqueued.append(first)
        self._writer.start()
        with ExitStack() as on_failure:
            on_failure.callback(self._writer.close)
            self.flush()
            on_failure.pop_all()
        self._endings = ExitStack()
        self._endings.callback(atexit.unregister, atexit.register(self._close))
        self._endings.enter_context(sigterm.listening(self._save_at_sigterm, self._queue.is_locked))
        self._endings.enter_context(before_close(store, self._before_store_closes))

    def _trained_names(self, state: State) -> list[str]:
        return list(state["weights"])

    def _before_update(self, read_inputs: Callable[[], UpdateInputs], continues: bool = False) -> Step:
        """Begin an update. The adapter applies it, and then passes the result to `_after_update`.

        `continues` means that the update belongs to the same step as the last one.
        """
        self._check_open()
        self._queue.check()
        sigterm.install()
        if continues:
            step = self._current
            step.call, step.closure_calls = step.call + 1, []
            if self._open_step() is step:  # if this update is interrupted, the step must not be written half done
                self._has_lost_step = True
                self._unqueued.pop()
        else:
            step = Step(self.step + 1, breaks_replay=self._has_lost_step)
            step.is_snapshot = self._writer.takes_snapshot(step.number)
        with self._collecting(step):
            inputs = read_inputs()
            self._loop.note_gradients(step.number, step.call, inputs.gradients)
            self._end_iteration(next_state=inputs.state)
            for collector in self._collectors_for(step):
                collector.before_update(step, inputs)
        return step

    def _after_update(self, step: Step, read_state: Callable[[], State]) -> None:
        """If this is interrupted, the step is left out and the next one gets a snapshot."""
        step.breaks_replay |= self._has_lost_step and not step.call
        self.step, self._current, self._has_lost_step = step.number, step, True
        step.meta = self._logs.open_step(continues=step.call > 0)
        if not self._loop.options.records_step(step.number):
            for collector in self._collectors:
                collector.after_unrecorded_update()
        elif not step.is_lost:
            with self._collecting(step):
                for collector in self._collectors:
                    collector.after_update(step)
                is_due = step.number % self._loop.options.snapshot_every == 0
                step.is_snapshot |= is_due or (step.breaks_replay and not self._loop.is_partial)
                state = read_state()
                for collector in self._collectors:
                    collector.record_state(step, state)
                self._unqueued.append(step)
        self._has_lost_step = step.is_lost
        self._queue_ended_steps()  # not earlier, or the writer thread would compete with the update for the GIL

    def _collectors_for(self, step: Step) -> list[Collector]:
        return self._collectors if self._loop.options.records_step(step.number) and not step.is_lost else []

    @contextmanager
    def _collecting(self, step: Step, loses_step: bool = True) -> Iterator[None]:
        """Turn a failure to describe the step into a warning, so that it does not end training."""
        try:
            yield
        except Warning:  # the user has asked for warnings to be errors
            raise
        except Exception as error:
            step.is_lost |= loses_step
            cause = str(error) if isinstance(error, GradStoreError) else f"{type(error).__name__}: {error}"
            loss = "is not recorded" if loses_step else "keeps no extras or generator state"
            self._loop.warn(f"step {step.number} {loss}: {cause}. Training goes on", key=f"{type(error)} {loss}")

    def _end_iteration(
        self, resumable: bool = False, is_explicit: bool = False, next_state: State | None = None
    ) -> None:
        """Close the last step. It becomes a resume point if it is a snapshot, or if `resumable` asks for one.

        After the next backward pass the random generators have advanced, and only a snapshot has kept their state.
        """
        if not (step := self._open_step()):
            return
        step.is_open = False  # first, so that the step is written even if a collector raises
        self._logs.close_step()
        is_before_backward = not self._loop.has_new_gradients
        if step.is_snapshot or (resumable and is_before_backward):
            with self._collecting(step, loses_step=False):
                state = next_state or self._loop.read_state()
                for collector in self._collectors:
                    collector.at_resume_point(step, state, is_explicit and is_before_backward)

    def _open_step(self) -> Step | None:
        return self._unqueued[-1] if self._unqueued and self._unqueued[-1].is_open else None

    def _queue_ended_steps(self) -> None:
        while self._unqueued and not (step := self._unqueued[0]).is_open:
            self._queue.add(step.nbytes, partial(self._writer.write, step))
            self._unqueued.popleft()  # only now, because a Ctrl-C may arrive while `add` waits for room
        self._issue_warnings()

    def _write_ended_steps(self) -> None:
        self._queue_ended_steps()
        self._queue.flush()
        self._issue_warnings()

    def _issue_warnings(self) -> None:
        while self._writer.warnings:
            self._loop.options.warn(self._writer.warnings.popleft())

    def _save_at_sigterm(self, is_fatal: bool) -> None:
        """The signal can interrupt any method, and training may go on after it, so this changes no attribute."""
        pusher = self._writer.pusher
        with pusher.hurrying(sigterm.SAVING_SECONDS / 2) if pusher else nullcontext():
            for step in (steps := list(self._unqueued)):
                self._queue.add(0, partial(self._writer.write_draft if step is steps[-1] else self._writer.write, step))
            self._queue.flush()
        if is_fatal:
            self._issue_warnings()
            with pusher.hurrying(sigterm.SAVING_SECONDS / 2) if pusher else nullcontext():
                self._writer.close()
            self._issue_warnings()

    def log(self, step: int | None = None, **values: Any) -> None:
        """Add values to a step's meta, as in `recorder.log(loss=loss)`.

        They go to the next step once its backward pass has run, and otherwise to the last step. `step` chooses
        between those two explicitly; any other number raises InvalidInputError.
        """
        self._check_open()
        self._logs.add(self._storable(values), step, self.step, self._loop.has_new_gradients)

    def _storable(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Copies of the values. An array becomes a list, and a value that meta cannot hold is left out."""
        copies: dict[str, Any] = {}
        for key, value in values.items():
            try:
                copies |= (
                    {key: value} if type(value) is PendingNumber else decode_meta(encode_meta({key: _listed(value)}))
                )
            except GradStoreError as error:
                self._loop.warn(f"the logged value {key!r} is left out: {error}")
        return copies

    def end_step(self) -> None:
        """End the loop's iteration here, so that a resumed run starts from the current random generators and extras.

        This is needed only if the loop draws random numbers between its update and the end of the iteration.
        """
        self._check_open()
        self._logs.close_step()
        if (step := self._open_step()) and step.is_snapshot:  # any other step stays open, as it may be the last one
            self._end_iteration(is_explicit=True)
            self._queue_ended_steps()

    def flush(self) -> None:
        """End the iteration and wait until all steps are on disk. Training can be resumed from the last of them."""
        self._check_open()
        self._end_iteration(resumable=True, is_explicit=True)
        self._write_ended_steps()

    def dump(self) -> str:
        """Store the gradients that `window=` holds in memory, and return their ref, such as "run/window-120".

        Raises InvalidInputError if the run has no window, or no step yet.
        """
        self._check_open()
        self._end_iteration(is_explicit=True)
        self._write_ended_steps()
        return self._writer.dump()

    def close(self) -> None:
        """Remove the hooks and write the remaining steps. Calling it again does nothing."""
        self._close(cleanly=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _traceback: object) -> None:
        with _not_hiding(error):
            self._close(cleanly=error is None)

    def _close(self, cleanly: bool = False) -> None:
        if self._process_id != os.getpid():  # already closed, or inherited by a forked worker
            return
        self._process_id = None
        with self._endings:
            self._hooks.close()
            self._write_last_steps(cleanly)

    def _before_store_closes(self, error: BaseException | None) -> None:
        """The recorder stays open, so that a further step raises instead of going unrecorded."""
        if self._process_id == os.getpid():
            with _not_hiding(error):
                self._write_last_steps(cleanly=error is None)

    def _write_last_steps(self, cleanly: bool) -> None:
        with ExitStack() as ending:
            for action in (self._issue_warnings, self._writer.close, self._write_ended_steps):  # last one first
                ending.callback(action)
            if cleanly or self._loop.has_new_gradients:
                self._end_iteration(resumable=cleanly)
            elif step := self._open_step():  # the exception may have come before the scheduler: no resume point
                step.is_open = False

    def _check_open(self) -> None:
        if self._process_id is None:
            raise InvalidInputError("the recorder is closed")


@contextmanager
def _not_hiding(error: BaseException | None) -> Iterator[None]:
    """While `error` is ending the program, a failure of the block becomes a note on it."""
    try:
        yield
    except Exception as failure:
        if error is None:
            raise
        if failure is not error:
            error.add_note(f"gradstore could not write the last steps either: {failure}")


def _listed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _listed(each) for key, each in value.items()}
    is_small_array = hasattr(value, "tolist") and 1 != math.prod(getattr(value, "shape", ())) <= MAX_LOGGED_VALUES
    return value.tolist() if is_small_array else value


class _Logs:
    """Decides which step a logged value belongs to, since loops log both before and after their update."""

    def __init__(self) -> None:
        self._last: dict[str, Any] | None = None  # the meta of the last step, while that step is open
        self._next: dict[str, Any] = {}
        self._early_keys: set[str] | None = None  # the keys that were logged before every update so far

    def add(self, values: Mapping[str, Any], step: int | None, last_step: int, has_new_gradients: bool) -> None:
        if step not in (None, last_step, last_step + 1) or (step == last_step and self._last is None):
            raise InvalidInputError(f"step {step} takes no logs now: the last step is {last_step}")
        for key, value in values.items():
            is_for_next = (has_new_gradients or key in (self._early_keys or ())) if step is None else step > last_step
            (self._next if is_for_next or self._last is None else self._last)[key] = value

    def open_step(self, continues: bool) -> dict[str, Any]:
        """The meta of the step that was just updated. Logs keep adding to this dict until `close_step`."""
        if continues:
            self._last, self._next = (self._last or {}) | self._next, {}
            return self._last
        self._last, self._next = self._next, {}
        self._early_keys = set(self._last) if self._early_keys is None else self._early_keys & set(self._last)
        return self._last

    @property
    def has_open_step(self) -> bool:
        return self._last is not None

    def close_step(self) -> None:
        self._last = None
