"""Read the tapes of a replay's steps, have the framework run them, and check their gradients against the digests."""

from collections.abc import Collection, Mapping
from typing import Any

from gradstore.errors import ReplayError, parsing
from gradstore.history.version import Version, node_of
from gradstore.recording.run import OtherMachineError, Rules, StoredTape, machine_changes
from gradstore.recording.weight_digests import digest_weights
from gradstore.runs.attachments import TAPE, TAPE_SHARED, numbered
from gradstore.store import Store, context_of
from gradstore.tensorlogic.get import trusted_resolver


class TapeReader:
    def __init__(self, store: Store, rules: Rules, approximate: bool) -> None:
        self._store, self._rules, self._approximate = store, rules, approximate
        self._shared: dict[str, Any] = {}  # the inputs of the last tape that other steps have too, by their digests
        self._later_gradients: dict[str, Any] = {}

    def run(self, version: Version, call: int, environment: Mapping[str, Any], weights: Any) -> dict[str, Any]:
        """The gradients that a tape gives to this update of the step. Empty if the update has no tape."""
        earlier, self._later_gradients = self._later_gradients if call else {}, {}
        if not version.taped or (attachment := numbered(TAPE, call)) not in version.attachments:
            return {}
        trusted_resolver(context_of(self._store), f"step {version.step}")
        with parsing("the tape of step", version.step):
            own = self._store.get(version, attachment=attachment, framework=self._rules.framework)
            shared = self._read_shared(version, numbered(TAPE_SHARED, call))
            tape = StoredTape(shared["program"], own["constants"], inputs := self._shared | own["inputs"])
            for_update = set(shared["gradients"].split("\0"))
        try:
            computed = self._rules.run_tape(environment, tape, weights, earlier)
        except ReplayError as error:
            raise self._error(f"step {version.step} cannot be rebuilt: {error}", environment) from error
        self._shared = {key: inputs[key] for key in self._shared}  # the framework may have moved them to its device
        self._later_gradients = {name: each for name, each in computed.items() if name not in for_update}
        gradients = {name: each for name, each in computed.items() if name in for_update}
        if wrong := self._mismatches(version, gradients, for_update):
            fact = f"the tape of step {version.step} gives a different gradient of {wrong[0]!r} than was recorded"
            raise self._error(fact, environment)
        return gradients

    def _read_shared(self, version: Version, attachment: str) -> Any:
        """Update `_shared`. Only the inputs that the last tape lacked are decoded."""
        stored = node_of(version).content(attachment, f"step {version.step}").schema.names
        keys = [name.removeprefix("inputs/") for name in stored if name.startswith("inputs/")]
        names = ["program", "gradients", *(f"inputs/{key}" for key in keys if key not in self._shared)]
        read = self._store.get(version, attachment=attachment, names=names, framework=self._rules.framework)
        self._shared = {key: self._shared[key] if key in self._shared else read["inputs"][key] for key in keys}
        return read

    def _mismatches(self, version: Version, gradients: Mapping[str, Any], names: Collection[str]) -> list[str]:
        content = node_of(version).value
        if missing := [name for name in names if name not in gradients or name not in content.schema.tensors]:
            return missing
        return [] if self._approximate else mismatched_gradients(version, gradients, self._rules)

    def _error(self, fact: str, environment: Mapping[str, Any]) -> ReplayError:
        if changes := machine_changes(environment, self._rules):
            advice = "" if self._approximate else ". With approximate=True (--approximate), get and restore accept that"
            return OtherMachineError(f"{fact}; {', '.join(changes)}{advice}")
        return ReplayError(f"{fact}. The stored data is intact, but the step did something that its tape lacks")


def mismatched_gradients(version: Version, gradients: Mapping[str, Any], rules: Rules) -> list[str]:
    """The names of those dense gradients that do not match the step's digests."""
    content = node_of(version).value
    tensors = content.schema.tensors
    dense = {name: each for name, each in gradients.items() if name in tensors and len(tensors[name].arrays) == 1}
    found = digest_weights(dense, rules.measure)
    return [name for name in dense if found[name].digest != content.summaries[tensors[name].arrays[0]].digest]
