"""Rebuild the gradients of taped steps for `Store.get`, by replaying the run up to them."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any, NamedTuple

from gradstore.errors import NoPayloadError
from gradstore.history.node import Node
from gradstore.history.version import Version, node_of
from gradstore.recording import run
from gradstore.recording.capture import duplicate
from gradstore.recording.replay import Replay
from gradstore.recording.run import Rules
from gradstore.recording.tapes import TapeReader
from gradstore.runs.attachments import SNAPSHOT, call_count, is_standalone
from gradstore.runtime.mutex import Mutex
from gradstore.store import Store

KEPT_REPLAYS = 3
"""Enough to read two runs beside a third that shows their noise. Each holds a whole training state."""


class _Position(NamedTuple):
    version: Version
    approximate: bool
    gradients: dict[str, Any]
    replay: Replay | None
    """The replay, paused just before this step's last update."""


class TapeResolver:
    """It keeps its last positions, so that reading steps in order rebuilds each of them once."""

    def __init__(self, store: Store, new_rules: Callable[[], Rules]) -> None:
        self._store, self._new_rules = store, new_rules
        self._positions: list[_Position] = []  # the most recently used is last
        self._lock = Mutex()

    def __call__(
        self, node: Node, names: Collection[str], framework: Any, approximate: bool, where: str
    ) -> dict[str, Any]:
        version = Version(node)
        with self._lock:
            try:
                position = self._position_at(version, approximate, where)
            except NoPayloadError as error:
                raise NoPayloadError(f"{where} cannot be rebuilt: {run.cause_of(error, version)}") from None
            self._positions.append(position)
            return dict(duplicate({name: position.gradients[name] for name in names}, framework))

    def _position_at(self, version: Version, approximate: bool, where: str) -> _Position:
        if known := self._take(version, approximate):
            return known
        if is_standalone(node_of(version)):
            del self._positions[: 1 - KEPT_REPLAYS]
            return _Position(version, approximate, self._run_standalone(version, approximate), None)
        replay = self._replay_before(version, approximate, where)
        for each, stored in replay.steps_to(version):
            replay.load_edits(each)
            gradients = replay.prepare_update(each, stored, needs_all=False)
            if each != version:
                replay.finish_update()
        return _Position(version, approximate, gradients, replay)

    def _take(self, version: Version, approximate: bool) -> _Position | None:
        """Remove a position from the cache, so that a replay which then fails is never reused."""
        for at, each in enumerate(self._positions):
            if (each.version, each.approximate) == (version, approximate):
                return self._positions.pop(at)
        return None

    def _replay_before(self, version: Version, approximate: bool, where: str) -> Replay:
        """From the nearest earlier position or snapshot."""
        for earlier in islice(self._store.log(version), 1, None):
            known = self._take(earlier, approximate)
            if SNAPSHOT in earlier.attachments:
                del self._positions[: 1 - KEPT_REPLAYS], known
                return Replay(self._store, earlier, self._new_rules(), approximate)
            if known and known.replay:
                known.replay.finish_update()
                return known.replay
        raise run.no_snapshot_error(self._store, version, where)

    def _run_standalone(self, version: Version, approximate: bool) -> dict[str, Any]:
        """The tapes have the trained weights, and the step's own snapshot has the frozen ones."""
        rules = self._new_rules()
        tapes, environment = TapeReader(self._store, rules, approximate), run.environment_at(self._store, version)
        frozen = self._store.get(version, attachment=SNAPSHOT, names="weights/*", framework=rules.framework)["weights"]
        gradients: dict[str, Any] = {}
        for call in range(call_count(version.attachments)):
            gradients |= tapes.run(version, call, environment, frozen)
        return gradients
