"""Replay a run from a snapshot, one step at a time. Both restore and audit are built on this."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from gradstore.errors import GradStoreError, NoPayloadError, ReplayError, parsing
from gradstore.history.version import Version, node_of
from gradstore.recording.capture import duplicate
from gradstore.recording.entry_digests import DIGEST_BYTES, digest_entries, entries_of, with_entries
from gradstore.recording.objects import MISSING
from gradstore.recording.run import NAMES_COVER_GRADIENTS, Call, Rules, State, complete_state, machine_changes
from gradstore.recording.tapes import TapeReader
from gradstore.recording.weight_digests import WeightDigest, changed_names, digest_weights, read_weight_digests
from gradstore.runs import attachments as names
from gradstore.runs.attachments import ENVIRONMENT, SETTINGS, call_count, numbered
from gradstore.runtime.forks import no_fork
from gradstore.store import Store, context_of
from gradstore.tensorlogic.get import Request, replay


class Recomputation(NamedTuple):
    """The user's code as the source of each step's gradients."""

    advance: Callable[[State, Version], dict[str, Any]]
    """Returns a step's gradients, and changes the state as the step does before its update, such as its buffers."""
    replica: str | None = None
    """On a replica, its own ref. That has its buffers and generators, which differ from those of rank 0."""


class Replay:
    """A replay in progress. `state` is the training state after `version`.

    Each step from `steps_to` goes through `load_edits`, `prepare_update` and `finish_update`.
    """

    def __init__(
        self,
        store: Store,
        snapshot: Version,
        rules: Rules,
        approximate: bool = False,
        recomputation: Recomputation | None = None,
    ) -> None:
        """`approximate` accepts gradients that do not match their digests."""
        self._store, self._rules, self._approximate, self._recomputation = store, rules, approximate, recomputation
        self._tapes = TapeReader(store, rules, approximate)
        self.edited: dict[str, str] = {}
        """A phrase for each tensor that was changed outside the optimizer between the last step's updates."""
        self.version = snapshot
        self.environment = store.get(snapshot, attachment=ENVIRONMENT)
        self.state = self.read_snapshot()
        # Without this set, a forger could drop a weight and bring it back later, changed, as a new one.
        self._seen_weights = set(self.state["weights"])
        self._digests = read_weight_digests(snapshot)
        self._optimizer_digests = self._read(snapshot, names.OPTIMIZER)
        self._unrecorded_buffers: set[str] = set()  # their digests have changed, but no step has their new values

    def read_snapshot(self) -> State:
        return complete_state(self._read(self.version, names.SNAPSHOT))

    def steps_to(self, last: Version) -> Iterator[tuple[Version, dict[str, Any]]]:
        """Yield each later version with those of its gradients that are not taped.

        Raises NoPayloadError at the first version that cannot be replayed.
        """
        request = Request([] if self._recomputation else None, None, self._rules.framework, None, False, True)
        for version, gradients in self._versions(last, request):
            if version.step != self.version.step + 1 or SETTINGS not in version.attachments:
                raise NoPayloadError(f"step {self.version.step + 1} was not recorded")
            if ENVIRONMENT in version.attachments:
                self.environment = self._store.get(version, attachment=ENVIRONMENT)
            if self._recomputation:
                advance = partial(self._recomputation.advance, self.state, version)
                yield version, self._rules.reproduce(self.environment, advance)
                continue
            is_whole = self._store.get(version, attachment=SETTINGS, names="whole")["whole"]
            if not is_whole and not self.environment.get(NAMES_COVER_GRADIENTS):
                raise NoPayloadError(f"step {version.step} holds only some of its gradients")
            yield version, gradients

    def _versions(self, last: Version, request: Request) -> Iterator[tuple[Version, Any]]:
        with no_fork():
            return replay(context_of(self._store), node_of(last), str(last), request, self.version.step + 1, None)

    def load_edits(self, version: Version, call: int = 0) -> dict[str, str]:
        """Apply what was changed outside the optimizer before an update. Returns a phrase for each edited tensor.

        A new weight and a changed setting do not count as edited.
        """
        read = partial(self._read, version, call=call)
        weights = {} if self._recomputation and not call else read(names.EDITS) | read(names.UNSELECTED_EDITS)
        edited = {name: repr(name) for name in weights if name in self._seen_weights}
        self._seen_weights |= set(weights)
        self.state["weights"] |= weights
        if edits := read(names.OPTIMIZER_EDITS):
            with parsing("the edits to the optimizer's state at step", version.step):
                self.state["optimizer"] = with_entries(self.state["optimizer"], **edits)
                entries = [name for name in (*edits["changed"], *edits["removed"]) if not self._rules.is_setting(name)]
            edited |= {name: f"the {optimizer_state_of(name)}" for name in entries if name not in edited}
        return edited

    def prepare_update(self, version: Version, stored: dict[str, Any], needs_all: bool = True) -> dict[str, Any]:
        """Run the step's tapes, and all of its updates but the last. Returns its gradients.

        Unless `needs_all`, gradients that the store lacks or approximates raise an error only in `finish_update`.
        """
        self.edited, gradients = {}, dict(stored)
        self._lacking = None if self._recomputation else _lacking_gradient(version, self._approximate)
        if self._lacking and needs_all:
            raise NoPayloadError(self._lacking)
        if not self._recomputation:
            self.state["buffers"] |= self._read(version, names.BUFFERS)
        for call in range(calls := call_count(version.attachments)):
            self.edited |= self.load_edits(version, call) if call else {}
            if not self._recomputation:
                gradients |= self._tapes.run(version, call, self.environment, self.state["weights"])
            if call < calls - 1:  # an update may overwrite its gradients
                self._update(version, call, duplicate(gradients, self._rules.framework))
        self._last_update = version, calls - 1, gradients
        return gradients

    def _update(self, version: Version, call: int, gradients: dict[str, Any]) -> None:
        given = read_call(partial(self._read, version, call=call), gradients, version.step)
        try:
            self.state = self._rules.replay(self.environment, self.state, given)
        except (GradStoreError, MemoryError, Warning):
            raise
        except Exception as error:  # the update is the user's code
            raise ReplayError(f"the update of step {version.step} fails in a replay ({error!r:.300})") from error

    def finish_update(self) -> None:
        """Apply the last update of the step that `prepare_update` has begun."""
        if self._lacking:
            raise NoPayloadError(self._lacking)
        self._update(*self._last_update)
        version = self._last_update[0]
        del self._last_update
        buffers = {} if self._recomputation else self._read(version, names.BUFFERS)  # the update may have changed them
        self.state["buffers"] |= buffers
        self._optimizer_digests = self._read(version, names.OPTIMIZER)
        self.state["optimizer"] = with_entries(self.state["optimizer"], self._optimizer_digests.get("settings", {}))

        self.version, before, self._digests = version, self._digests, read_weight_digests(version)
        self._unrecorded_buffers.update(changed_names(before["buffers"], self._digests["buffers"]))
        self._unrecorded_buffers.difference_update(self.state["buffers"] if self._recomputation else buffers)
        for part, digests in self._digests.items():  # a tensor without a digest has been removed
            has_unselected = NAMES_COVER_GRADIENTS in self.environment
            kept = set(self.state[part]) - set(before[part]) if has_unselected else ()
            self.state[part] = {
                name: each for name, each in self.state[part].items() if name in digests or name in kept
            }

    def deviations(self) -> dict[str, float]:
        is_replica = self._recomputation and self._recomputation.replica
        return deviations(self.state, self._digests | ({"buffers": {}} if is_replica else {}), self._rules)

    def optimizer_deviations(self) -> list[str]:
        """The entries of the optimizer's state that do not match their digests. Format 1 has no such digests."""
        if not (stored := self._optimizer_digests):
            return []
        with parsing("the digests of the optimizer's state at step", self.version.step):
            entries = {
                n: each for n, each in entries_of(self.state["optimizer"]).items() if n not in stored["settings"]
            }
            found = digest_entries(entries, self._rules.measure, bool(stored["blake3"])).by_name
            if len(found) * DIGEST_BYTES != len(packed := stored["digests"]):
                return [""]
            return [
                name for at, name in enumerate(sorted(found)) if not packed.startswith(found[name], at * DIGEST_BYTES)
            ]

    def check_buffers(self) -> None:
        """Raise NoPayloadError if a buffer is outdated because an option such as `every` left its values out."""
        if self._unrecorded_buffers and (outdated := self._unrecorded_buffers.intersection(self.deviations())):
            raise NoPayloadError(f"step {self.version.step} holds only a digest of the buffer {min(outdated)!r}")

    def rounding_causes(self, in_backward: bool = False) -> list[str]:
        """Innocent explanations of a small deviation: how this machine differs, or else nondeterministic kernels."""
        changes = machine_changes(self.environment, self._rules)
        return changes or self._rules.nondeterminism(self.environment, in_backward)

    def _read(self, version: Version, attachment: str, call: int = 0) -> Any:
        """The attachment as the framework's arrays, or an empty dict if the version lacks it."""
        if (name := numbered(attachment, call)) not in version.attachments:
            return {}
        framework = "numpy" if attachment == names.DRAWS else self._rules.framework
        return self._store.get(version, attachment=name, framework=framework)


def _lacking_gradient(version: Version, approximate: bool) -> str | None:
    """Why the step's update cannot be replayed from its stored and taped gradients, if that is so."""
    content, taped = node_of(version).value, node_of(version).taped_names
    for name, tensor in content.schema.tensors.items():
        entry = content.entry(array := tensor.arrays[0])
        if entry.chunks is None and name not in taped:
            return f"step {version.step} holds only a fingerprint of {name!r}"
        if entry.loss and entry.loss.digest != content.summaries[array].digest and not approximate:
            return f"step {version.step} holds only an approximation of its gradients"
    return None


def read_call(read: Callable[[str], Any], gradients: Any, step: int, given: Any = MISSING) -> Call:
    """Assemble an update's inputs from the attachments that `read` returns. `given` replaces the stored settings."""
    stored = read(SETTINGS)
    with parsing("the settings attachment of step", step):
        settings = stored["given"] if given is MISSING else given
        more = {
            key: each for key, each in (("closure", stored["closure"]), ("arguments", read(names.ARGUMENTS))) if each
        }
        return Call(gradients | read(names.GRADIENTS), settings | more if more else settings, read(names.DRAWS))


def optimizer_state_of(entry: str) -> str:
    return f"optimizer state for {entry!r}" if entry else "optimizer state"


def deviations(state: State, recorded: dict[str, dict[str, WeightDigest]], rules: Rules) -> dict[str, float]:
    """The weights and buffers that do not match their recorded digests, with the distance of their sampled values."""
    found = {}
    for part, expected in recorded.items():
        tensors = {name: each for name, each in state[part].items() if name in expected}
        for name, actual in digest_weights(tensors, rules.measure).items():
            if actual.digest != expected[name].digest:
                found[name] = actual.distance(expected[name])
        found |= {name: float("inf") for name in expected if name not in tensors}
    return found
