"""Follow a run from a snapshot, one step at a time: the engine of both restore and audit."""

from collections.abc import Iterator
from typing import Any

from gradstore.errors import NoPayloadError, parsing
from gradstore.history.version import Version
from gradstore.recording import run
from gradstore.recording.run import Rules
from gradstore.recording.weight_digests import WeightDigest, digest_weights, read_weight_digests
from gradstore.store import Store


class Follower:
    """Holds the state at `version`."""

    def __init__(self, store: Store, snapshot: Version, rules: Rules) -> None:
        self._store, self._rules = store, rules
        self.version = snapshot
        self.environment = store.get(snapshot, attachment=run.ENVIRONMENT)
        self.state = run.whole_state(self.read(run.SNAPSHOT))
        self._names_so_far = set(self.state["weights"])  # or a forger could drop a weight and bring in another as new

    def read(self, attachment: str, version: Version | None = None) -> Any:
        """An attachment, in the framework's arrays; an empty dict where there is none."""
        version = version or self.version
        if attachment not in version.attachments:
            return {}
        return self._store.get(version, attachment=attachment, framework=self._rules.framework)

    def steps_to(self, last: Version, approximate: bool = False) -> Iterator[tuple[Version, dict[str, Any]]]:
        """Each later version and its gradients. Raises NoPayloadError at the first that cannot be replayed."""
        for version, gradients in self._store.replay(last, self.version.step + 1, framework=self._rules.framework):
            if version.step != self.version.step + 1 or run.SETTINGS not in version.attachments:
                raise NoPayloadError(f"step {self.version.step + 1} was not recorded")
            if not self._store.get(version, attachment=run.SETTINGS, names="whole")["whole"]:
                raise NoPayloadError(f"step {version.step} holds only some of its gradients")
            if not approximate and any(each.decoded_digest != each.digest for each in version.tensors.values()):
                raise NoPayloadError(f"step {version.step} holds only an approximation of its gradients")
            yield version, gradients

    def apply_edits(self, version: Version) -> list[str]:
        """Take over the weights that were changed from outside before this step, and name those that existed."""
        edits = self.read(run.EDITS, version)
        changed = [name for name in edits if name in self._names_so_far]
        self._names_so_far |= set(edits)
        self.state["weights"] |= edits
        if run.ENVIRONMENT in version.attachments:
            self.environment = self._store.get(version, attachment=run.ENVIRONMENT)
        return changed

    def update(self, version: Version, gradients: dict[str, Any]) -> None:
        stored = self.read(run.SETTINGS, version)
        with parsing("the settings of step", version.step):
            settings = stored["given"] | {"closure": stored["closure"]} if stored["closure"] else stored["given"]
        self.state["buffers"] |= self.read(run.BUFFERS, version)
        with self._rules.applying(self.environment):
            self.state = run.whole_state(self._rules.update_in(self.environment)(self.state, gradients, settings))
        self.version = version
        for part, marks in self._marks().items():  # what is no longer marked has been removed
            self.state[part] = {name: each for name, each in self.state[part].items() if name in marks}

    def deviations(self) -> dict[str, float]:
        """The weights and buffers that are not as recorded, and how far their samples are."""
        return deviations(self.state, self._marks(), self._rules)

    def excuses(self, in_backward: bool = False) -> list[str]:
        """All that could explain a slight deviation, other than a forgery."""
        environment, rules = self.environment, self._rules
        return run.machine_changes(environment, rules) or rules.nondeterminism(environment, in_backward)

    def _marks(self) -> dict[str, dict[str, WeightDigest]]:
        return read_weight_digests(self.version)


def deviations(state: run.State, recorded: dict[str, dict[str, WeightDigest]], rules: Rules) -> dict[str, float]:
    found = {}
    for part, marks in recorded.items():
        marked = {name: each for name, each in state[part].items() if name in marks}
        for name, mark in digest_weights(marked, rules.measure).items():
            if mark.digest != marks[name].digest:
                found[name] = mark.distance(marks[name])
        found |= {name: float("inf") for name in marks if name not in state[part]}
    return found
