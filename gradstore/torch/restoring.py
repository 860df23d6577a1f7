"""Restore and audit a PyTorch run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.analysis.gather import Part, assemble
from gradstore.analysis.ranks import shard_members
from gradstore.errors import InvalidInputError
from gradstore.history.revisions import Revision, label
from gradstore.history.walk import Progress
from gradstore.recording import extras, run
from gradstore.recording.auditing import AuditReport
from gradstore.recording.options import Checks, parse_options
from gradstore.recording.ranks import audit_ranks, check_same_step, rebuild_rank, replica_revision, shard_revision
from gradstore.recording.restoring import Restored, random_state_at, read_resume_point
from gradstore.runs.attachments import SETTINGS
from gradstore.runs.ranks import Rank, rank_of
from gradstore.store import Store
from gradstore.torch import shards
from gradstore.torch.device import generators, placement
from gradstore.torch.live import OPTIMIZER_ONLY, LiveModel, parameter_names
from gradstore.torch.ranks import Ranks, find_membership, is_distributed, membership_in
from gradstore.torch.rules import OptimizerLike, TorchRules, class_name, has_class_name

_MODEL_PARTS: tuple[Part, ...] = ("weights", "buffers")


@torch.inference_mode(False)  # an optimizer cannot update inference tensors in place
def restore(
    store: Store,
    revision: Revision,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: extras.Extra = None,
    rng: bool = True,
    approximate: bool = False,
    progress: Progress | None = None,
    ranks: Ranks = "auto",
    group: Any = None,
) -> Restored:
    """Put `model` and `optimizer` into their state just after a step. If that fails, neither is changed.

    With `extra`, those objects are loaded too, and the state is the one that the next iteration starts from. If the
    step keeps the global random generators, they are set unless `rng` is false. `progress(done, total)` is called after
    each replayed step. In a distributed run each rank gets its own state, and for a sharded model all must call this.

    Raises NoPayloadError if the recorded data does not allow an exact replay, unless `approximate` is true, and
    InvalidInputError if the model or optimizer does not fit the run.

        restore(store, "run@1000", model, optimizer, extra={"scheduler": scheduler})
    """
    membership, live = find_membership(model, ranks, group), LiveModel(model, optimizer)
    read = partial(_read_checkpoint, store, live=live, extra=extra, approximate=approximate, progress=progress)
    if membership and membership.sharded:
        number, world = membership.number, membership.world
        checkpoint, steps_and_launches = membership.on_all_ranks(
            lambda: read(shard_revision(store, revision, number, world)),
            lambda own: (own.restored.step, own.rank and own.rank.launch),
        )
        check_same_step(revision, steps_and_launches)
    else:
        if not membership and ranks != "single" and is_distributed():  # the model may be wrapped in DDP only later
            membership = membership_in(group, sharded=False)
        number, world = (membership.number, membership.world) if membership else (0, 1)
        checkpoint = read(replica_revision(store, revision, number, world))

    state, environment = checkpoint.restored.state, checkpoint.environment
    live.load_model(state)
    sharded_keys = checkpoint.rank.sharded_state if checkpoint.rank else ()
    live.load_optimizer(state["optimizer"], checkpoint.groups, environment, sharded_keys)
    extras.load_extras(extras.named_extras(extra), checkpoint.extras)
    if rng and checkpoint.generators:
        extras.set_random_state(checkpoint.generators)
        layouts = environment["layouts"]
        new_devices = {layouts[name][0]: device for name, device in live.devices().items() if name in layouts}
        generators.load(checkpoint.generators, new_devices)
    return checkpoint.restored


@dataclass(frozen=True)
class _Checkpoint:
    """Everything that `restore` loads. It is read and checked in full before any of the user's objects changes."""

    restored: Restored
    environment: dict[str, Any]
    groups: list[dict[str, Any]]
    extras: dict[str, Any]
    generators: dict[str, Any] | None
    rank: Rank | None


def _read_checkpoint(
    store: Store, revision: Revision, live: LiveModel, extra: extras.Extra, approximate: bool, progress: Progress | None
) -> _Checkpoint:
    version, where = run.recorded(store, revision), label(revision)
    rules, objects = TorchRules(live.optimizer, live.devices()), extras.named_extras(extra)
    environment = run.environment_at(store, version)
    rules.update_for(environment)  # raises for a run of another framework
    if live.optimizer and not has_class_name(live.optimizer, recorded := environment["optimizer"]):
        raise InvalidInputError(f"{where} was recorded with {recorded}, not {class_name(live.optimizer)}")
    is_first = SETTINGS not in version.attachments  # its parameter groups are only in its resume point
    resume = read_resume_point(store, revision, objects, rules) if extra is not None or is_first else {}
    restored = rebuild_rank(store, revision, rules, approximate, progress)
    restored.state["weights"] |= resume.get("edits", {})
    groups = resume["settings"]["groups"] if resume else _recorded_groups(store, version)
    rank = rank_of(version)
    live.check_fits(restored.state, where)
    live.check_shards(rank.shards if rank else {}, where)
    states = {name: resume["extra"][name] for name in objects}
    for name, each in objects.items():
        if not isinstance(each, nn.Module):  # a module copies a state, but other objects may keep the given tensors
            states[name] = placement.placed_like(states[name], each.state_dict())
    return _Checkpoint(restored, environment, groups, states, random_state_at(store, version), rank)


def _recorded_groups(store: Store, revision: Revision) -> list[dict[str, Any]]:
    return list(store.get(revision, attachment=SETTINGS, names="given/*", framework="torch")["given"]["groups"])


def weights_at(
    store: Store,
    revision: Revision,
    *,
    optimizer: OptimizerLike = None,
    approximate: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Return the model's `state_dict` just after a step, on the CPU. The model's code is not needed.

    The steps since the snapshot are replayed on the kind of device that recorded them. A sharded run gives whole
    tensors. `optimizer` is the class or an instance of an optimizer from outside `torch.optim`. The other arguments
    and the errors are those of `restore`.

        model.load_state_dict(weights_at(store, "run@77"))
    """

    def state_at(own: Revision) -> run.State:
        return rebuild_rank(store, own, TorchRules(optimizer), approximate, progress).state

    if members := shard_members(store, revision):
        states, versions = [(each.rank, state_at(each.where)) for each in members], [each.version for each in members]
        weights, buffers = (
            assemble([(rank, state[part]) for rank, state in states], part, label(revision), "torch")
            for part in _MODEL_PARTS
        )
    else:
        state, versions = state_at(revision), [run.recorded(store, revision)]
        weights, buffers = state["weights"], state["buffers"]
    state_dict = {name: each for name, each in weights.items() if not name.startswith(OPTIMIZER_ONLY)}
    for version in versions:
        aliases = run.environment_at(store, version).get("aliases", {})
        state_dict |= {alias: weights[name] for alias, name in aliases.items()}
    return state_dict | dict(buffers)


def audit(
    store: Store,
    revision: Revision,
    *,
    optimizer: OptimizerLike = None,
    model: nn.Module | None = None,
    recompute: Callable[[nn.Module, int], object] | None = None,
    **checks: Any,
) -> AuditReport:
    """Replay the run up to `revision`, and report the first step that does not follow from the one before.

    Without `recompute`, this proves that the run is consistent, not that its gradients came from your data.
    `recompute(model, step)` gets `model` with the weights from before that step, and runs the step's backward pass.
    `optimizer` is the class or an instance of an optimizer from outside `torch.optim`. The checks are `tolerance`,
    `allow_edits`, `sample` and `progress`; see docs/recording.md, and docs/distributed.md for runs of several ranks.
    Raises NoPayloadError if the run cannot be replayed.

        report = audit(store, "run")
        assert report.ok, report.message
    """
    if (model is None) != (recompute is None):
        raise InvalidInputError("recompute= and model= go together: the model is loaded with each step's weights")

    def gradients(state: run.State, step: int) -> dict[str, Any]:
        assert model is not None and recompute is not None  # noqa: PT018
        live = LiveModel(model, optimizer if isinstance(optimizer, Optimizer) else None)
        live.check_fits(state, label(revision))
        live.load_model(state)
        for weight in live.weights.values():
            weight.grad = None
        with torch.enable_grad():
            given = recompute(model, step)
        trained = set(parameter_names(*_recorded_groups(store, f"{label(revision)}@{step}")))
        rules.devices = {device for name, device in live.devices().items() if name in trained}
        found = given if isinstance(given, Mapping) else {name: each.grad for name, each in live.weights.items()}
        return {name: shards.local(each) for name, each in found.items() if each is not None and name in trained}

    rules = TorchRules(optimizer, None if model is None else LiveModel(model, None).devices())
    return audit_ranks(store, revision, rules, recompute and gradients, parse_options(Checks, checks))
