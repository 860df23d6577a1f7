"""Replay a run from a snapshot, one step at a time. Both restore and audit are built on this."""

from collections.abc import Iterator
from typing import Any

from gradstore.errors import NoPayloadError, parsing
from gradstore.history.version import Version
from gradstore.recording.run import Rules, State, complete_state
from gradstore.recording.weight_digests import WeightDigest, changed_names, digest_weights, read_weight_digests
from gradstore.runs.attachments import BUFFERS, EDITS, ENVIRONMENT, SETTINGS, SNAPSHOT
from gradstore.store import Store


class Replay:
    """A replay in progress. `state` is the training state after `version`."""

    def __init__(self, store: Store, snapshot: Version, rules: Rules) -> None:
        self._store, self._rules = store, rules
        self.version = snapshot
        self.environment = store.get(snapshot, attachment=ENVIRONMENT)
        self.state = self.read_snapshot()
        # Without this set, a forger could drop a weight and bring it back later, changed, as a new one.
        self._seen_weights = set(self.state["weights"])
        self._digests = read_weight_digests(snapshot)
        self._unrecorded_buffers: set[str] = set()  # their digests have changed, but no step has their new values

    def read_snapshot(self) -> State:
        return complete_state(self._read(self.version, SNAPSHOT))

    def steps_to(self, last: Version, approximate: bool = False) -> Iterator[tuple[Version, dict[str, Any]]]:
        """Yield each later version with its gradients. Raises NoPayloadError at the first that cannot be replayed."""
        for version, gradients in self._store.replay(last, self.version.step + 1, framework=self._rules.framework):
            if version.step != self.version.step + 1 or SETTINGS not in version.attachments:
                raise NoPayloadError(f"step {self.version.step + 1} was not recorded")
            if not self._store.get(version, attachment=SETTINGS, names="whole")["whole"]:
                raise NoPayloadError(f"step {version.step} holds only some of its gradients")
            if not approximate and any(each.decoded_digest != each.digest for each in version.tensors.values()):
                raise NoPayloadError(f"step {version.step} holds only an approximation of its gradients")
            yield version, gradients

    def prepare(self, version: Version) -> list[str]:
        """Load the step's edited weights and environment. Returns the names of the edited weights that are not new."""
        edits = self._read(version, EDITS)
        changed = [name for name in edits if name in self._seen_weights]
        self._seen_weights |= set(edits)
        self.state["weights"] |= edits
        if ENVIRONMENT in version.attachments:
            self.environment = self._store.get(version, attachment=ENVIRONMENT)
        return changed

    def update(self, version: Version, gradients: dict[str, Any]) -> None:
        stored = self._read(version, SETTINGS)
        with parsing("the settings attachment of step", version.step):
            settings = stored["given"] | {"closure": stored["closure"]} if stored["closure"] else stored["given"]
        self.state["buffers"] |= (buffers := self._read(version, BUFFERS))
        with self._rules.reproducing(self.environment):
            self.state = complete_state(self._rules.update_for(self.environment)(self.state, gradients, settings))
        self.version, before, self._digests = version, self._digests, read_weight_digests(version)
        self._unrecorded_buffers.update(changed_names(before["buffers"], self._digests["buffers"]))
        self._unrecorded_buffers.difference_update(buffers)
        for part, digests in self._digests.items():  # a tensor without a digest has been removed
            self.state[part] = {name: each for name, each in self.state[part].items() if name in digests}

    def deviations(self) -> dict[str, float]:
        return deviations(self.state, self._digests, self._rules)

    def check_buffers(self) -> None:
        """Raise NoPayloadError if a buffer is outdated because an option such as `every` left its values out."""
        if self._unrecorded_buffers and (outdated := self._unrecorded_buffers.intersection(self.deviations())):
            raise NoPayloadError(f"step {self.version.step} holds only a digest of the buffer {min(outdated)!r}")

    def rounding_causes(self, in_backward: bool = False) -> list[str]:
        """Innocent explanations of a small deviation: how this machine differs, or else nondeterministic kernels."""
        then, now = self.environment["machine"], self._rules.machine()
        changes = [f"{key} was {then.get(key)} and is {now[key]}" for key in now if then.get(key) != now[key]]
        return changes or self._rules.nondeterminism(self.environment, in_backward)

    def _read(self, version: Version, attachment: str) -> Any:
        """The attachment as the framework's arrays, or an empty dict if the version lacks it."""
        if attachment not in version.attachments:
            return {}
        return self._store.get(version, attachment=attachment, framework=self._rules.framework)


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
