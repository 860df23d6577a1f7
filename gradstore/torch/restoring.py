"""Restore and audit a PyTorch run."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.analysis.gather import Part, assemble
from gradstore.analysis.ranks import shard_members
from gradstore.errors import InvalidInputError, NoPayloadError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.history.walk import Progress
from gradstore.recording import extras, run
from gradstore.recording.auditing import AuditReport
from gradstore.recording.objects import kind_of
from gradstore.recording.options import Checks, parse_options
from gradstore.recording.ranks import audit_ranks, check_same_step, rebuild_rank, replica_revision, shard_revision
from gradstore.recording.resolving import TapeResolver
from gradstore.recording.restoring import Restored, load_resume_edits, random_state_at, read_resume_point
from gradstore.runs.attachments import ENVIRONMENT, SETTINGS, WRAPPERS, entry_name, numbered
from gradstore.runs.ranks import Rank, rank_of
from gradstore.store import Store, optimizer_of
from gradstore.tensorlogic.context import Resolver
from gradstore.torch import loading
from gradstore.torch.collectors.wrappers import counters_of, load_counters
from gradstore.torch.device import generators
from gradstore.torch.live import OPTIMIZER_ONLY, LiveModel
from gradstore.torch.objects import TorchObjects, is_optimizer
from gradstore.torch.optimizers import (
    SETTINGS_ENTRY,
    class_name,
    has_class_name,
    optimizer_list,
    parameter_names,
    weights_of,
    wrappers_of,
)
from gradstore.torch.ranks import Membership, Ranks, find_membership, is_distributed, membership_in
from gradstore.torch.recomputing import Recomputer, StepFunction, given_at
from gradstore.torch.rules import TorchRules, check_is_torch
from gradstore.torch.twins import OptimizerLike, as_recorded, recorded_optimizers
from gradstore.values.names import patterns_of, select

_MODEL_PARTS: tuple[Part, ...] = ("weights", "buffers")


@torch.inference_mode(False)  # an optimizer cannot update inference tensors in place
def restore(
    store: Store,
    revision: Revision,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: extras.Extra = None,
    rng: bool = True,
    approximate: bool = False,
    progress: Progress | None = None,
    ranks: Ranks = "auto",
    group: Any = None,
    recompute: StepFunction | None = None,
) -> Restored:
    """Put `model` and `optimizer` into their state just after a step. If the replay fails, neither is changed.

    For a run of several optimizers, pass all of them or none. With `extra`, those objects are loaded too, and the state
    is the one that the next iteration starts from. If the step keeps the global random generators, they are set unless
    `rng` is false. `progress(done, total)` is called after each replayed step. In a distributed run each rank gets its
    own state, and for a sharded model all must call this.

    `recompute(model, step)` runs that step's backward pass, and any clipping, on your data. It is called for each step
    since the snapshot, and its gradients are checked against the recorded digests, so fingerprints suffice.

    Unless `approximate` is true, raises NoPayloadError if the recorded data does not allow an exact replay, and
    ReplayError if the replay gives other bits. Raises InvalidInputError if the model or optimizer does not fit the run.

        restore(store, "run@1000", model, optimizer, extra={"scheduler": scheduler})
    """
    membership = find_membership(model, ranks, group)
    optimizers = [] if optimizer is None else optimizer_list(optimizer)
    if recompute is not None and not callable(recompute):
        raise InvalidInputError(f"recompute must be a function of the model and the step, not {recompute!r:.80}")

    def read(own: Revision) -> _Checkpoint:
        live = _in_recorded_order(LiveModel(model, optimizers), store, own)
        rules = TorchRules([each.optimizer for each in live.optimizers] or optimizer_of(store), live.devices())
        recomputer = recompute and Recomputer(store, model, optimizers, recompute, rules)
        undo.enter_context(recomputer.undoing(keeps_generators=rng) if recomputer else nullcontext())
        advance = recomputer.advance if recomputer else None
        rebuild = partial(rebuild_rank, store, own, rules, approximate, progress, advance)
        return _read_checkpoint(store, own, live, extra, rules, rebuild)

    with ExitStack() as undo:
        checkpoint = _read_for_this_rank(store, revision, read, membership, ranks, group)
    _load_checkpoint(checkpoint, extra, rng)
    load_counters([each for each in wrappers_of(optimizer or []) if counters_of(each)], checkpoint.counters)
    return checkpoint.restored


def _read_for_this_rank(
    store: Store,
    revision: Revision,
    read: Callable[[Revision], "_Checkpoint"],
    membership: Membership | None,
    ranks: Ranks,
    group: Any,
) -> "_Checkpoint":
    if membership and membership.sharded:
        number, world = membership.number, membership.world
        checkpoint, steps_and_launches = membership.on_all_ranks(
            lambda: read(shard_revision(store, revision, number, world)),
            lambda own: (own.restored.step, own.rank and own.rank.launch),
        )
        check_same_step(revision, steps_and_launches)
        return checkpoint
    if not membership and ranks != "single" and is_distributed():  # the model may be wrapped in DDP only later
        membership = membership_in(group, sharded=False)
    number, world = (membership.number, membership.world) if membership else (0, 1)
    return read(replica_revision(store, revision, number, world))


def _load_checkpoint(checkpoint: "_Checkpoint", extra: extras.Extra, rng: bool) -> None:
    state, environment, live = checkpoint.restored.state, checkpoint.environment, checkpoint.live
    loading.load_model(live, state)
    sharded_keys = checkpoint.rank.sharded_state if checkpoint.rank else ()
    for each, groups, recorded in zip(
        live.optimizers, checkpoint.groups, recorded_optimizers(environment), strict=False
    ):
        each.load(state["optimizer"], groups, recorded, sharded_keys, drops_attributes=not checkpoint.restored.step)
    for weight in live.weights.values() if live.optimizers else ():
        weight.grad = None  # otherwise the next backward pass would add to a stale gradient
    extras.load_extras(extras.named_extras(extra), checkpoint.extras, TorchObjects)
    if rng and checkpoint.generators:
        extras.set_random_state(checkpoint.generators)
        layouts = environment["layouts"]
        new_devices = {layouts[name][0]: device for name, device in live.devices().items() if name in layouts}
        generators.load(checkpoint.generators, new_devices)


@dataclass(frozen=True)
class _Checkpoint:
    """Everything that `restore` loads. It is read and checked in full before any of the user's objects changes."""

    restored: Restored
    environment: dict[str, Any]
    live: LiveModel
    """The user's objects, with the optimizers in the recorded order."""
    groups: list[Any]
    """For each optimizer, its stored parameter groups, or None if its state has the ones to load."""
    extras: dict[str, Any]
    generators: dict[str, Any] | None
    rank: Rank | None
    counters: list[Any]
    """Those of the wrappers around the optimizers."""


def _read_checkpoint(
    store: Store,
    revision: Revision,
    live: LiveModel,
    extra: extras.Extra,
    rules: TorchRules,
    rebuild: Callable[[], Restored],
) -> _Checkpoint:
    version, where = run.recorded(store, revision), label(revision)
    environment, objects = run.environment_at(store, version), extras.named_extras(extra)
    is_first = SETTINGS not in version.attachments  # its parameter groups are only in its resume point
    resume = read_resume_point(store, revision, objects, rules) if extra is not None or is_first else {}
    restored = rebuild()
    entries = restored.state["optimizer"]
    if resume:
        load_resume_edits(restored.state, resume)
        groups = [resume["settings"][numbered("groups", each.number)] for each in live.optimizers]
    else:
        given = given_at(store, version, 0)["groups"]
        groups = [None if entry_name(each.number, SETTINGS_ENTRY) in entries else given for each in live.optimizers]
    rank = rank_of(version)
    loading.check_fits(live, restored.state, where)
    loading.check_shards(live, rank.shards if rank else {}, where)
    for each in live.optimizers:
        each.rebuilt_states(entries)  # raises now if a class is not imported
    states = {name: resume["extra"][name] for name in objects}
    counters = store.get(version, attachment=WRAPPERS) if WRAPPERS in version.attachments else []
    return _Checkpoint(restored, environment, live, groups, states, random_state_at(store, version), rank, counters)


def _in_recorded_order(live: LiveModel, store: Store, revision: Revision) -> LiveModel:
    """Match each recorded optimizer with the live one of its class that shares the most parameters with it."""
    environment, where = run.environment_at(store, run.recorded(store, revision)), label(revision)
    check_is_torch(environment)
    given, matched = [each.optimizer for each in live.optimizers], []
    recorded = recorded_optimizers(environment) if given else []
    classes = " and ".join(each["optimizer"] for each in recorded)
    error = InvalidInputError(f"{where} was recorded with {classes}, not {' and '.join(map(class_name, given))}")
    if len(given) != len(recorded):
        raise error
    for each in recorded:
        own = set(parameter_names({"params": each.get("params", "")}))
        fitting = [one for one in given if has_class_name(as_recorded(one, each["optimizer"]), each["optimizer"])]
        if not fitting:
            raise error
        best = max(fitting, key=lambda one: -len(own ^ {live.names[id(weight)] for weight in weights_of(one)}))
        given = [one for one in given if one is not best]
        matched.append(as_recorded(best, each["optimizer"]))
    return LiveModel(live.model, matched, live.sharded)


def new_resolver(store: Store, optimizer: OptimizerLike) -> Resolver:
    """What a store with `trust_tapes` rebuilds its taped steps with."""
    return torch.inference_mode(False)(TapeResolver(store, partial(TorchRules, optimizer)).__call__)


def weights_at(
    store: Store,
    revision: Revision,
    *,
    optimizer: OptimizerLike = None,
    names: str | Iterable[str] | None = None,
    trained: bool = False,
    approximate: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Return the model's `state_dict` just after a step, on the CPU. The model's code is not needed.

    The steps since the snapshot are replayed on the kind of device that recorded them. A sharded run gives whole
    tensors. `optimizer` is the class or an instance of an optimizer from outside `torch.optim`, or a list of them.
    `names` keeps only the tensors that match a pattern, and `trained` only the weights that an optimizer has trained,
    such as a LoRA adapter. With either, a trained tensor that is not the model's is there too, named as in
    "optimizer:0.3" by its group and position. The other arguments and the errors are those of `restore`.

        model.load_state_dict(weights_at(store, "run@77"))
    """
    state_dict = stored_weights_at(store, revision, optimizer, names, trained, approximate, progress)
    objects = TorchObjects()
    return {name: objects.rebuild(each) for name, each in state_dict.items() if kind_of(each) != "unknown"}


def stored_weights_at(
    store: Store,
    revision: Revision,
    optimizer: OptimizerLike,
    names: str | Iterable[str] | None,
    trained: bool,
    approximate: bool,
    progress: Progress | None,
) -> dict[str, Any]:
    """Like `weights_at`, but a tensor subclass stays a dict that has its inner tensors, so its class is not needed."""

    def state_at(own: Revision) -> run.State:
        return rebuild_rank(store, own, TorchRules(optimizer or optimizer_of(store)), approximate, progress).state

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
    if trained or names is not None or not state_dict:
        state_dict = dict(weights)
    aliases: dict[str, str] = {}
    for version in versions:
        aliases |= run.environment_at(store, version).get("aliases", {})
    state_dict |= {alias: weights[name] for alias, name in aliases.items() if name in weights} | dict(buffers)
    wanted = set(state_dict) if names is None else select(patterns_of(names), state_dict, label(revision))
    if trained:
        ever = {name for version in versions for name in _ever_trained(store, version)}
        wanted = {name for name in wanted if aliases.get(name, name) in ever}
    return {name: each for name, each in state_dict.items() if name in wanted}


def _ever_trained(store: Store, last: Version) -> set[str]:
    """The weights that an optimizer had and that were not frozen, at any step. Format 1 has only their gradients."""
    names: set[str] = set()
    for version in store.log(last):
        names.update(version.tensors)
        if ENVIRONMENT in version.attachments:
            with suppress(NoPayloadError):
                names.update(store.get(version, attachment=ENVIRONMENT).get("trained", "").split("\0"))
    return names


def audit(
    store: Store,
    revision: Revision,
    *,
    optimizer: OptimizerLike = None,
    model: nn.Module | None = None,
    recompute: StepFunction | None = None,
    **checks: Any,
) -> AuditReport:
    """Replay the run up to `revision`, and report the first step that does not follow from the one before.

    Without `recompute`, this proves that the run is consistent, not that its gradients came from your data.
    `recompute(model, step)` gets `model` with the weights from before that step, and runs the step's backward pass.
    `optimizer` is the class or an instance of an optimizer from outside `torch.optim`, or a list of them. The checks
    are `tolerance`, `allow_edits`, `sample` and `progress`; see docs/recording.md, and docs/distributed.md for runs of
    several ranks. Raises NoPayloadError if the run cannot be replayed.

        report = audit(store, "run")
        assert report.ok, report.message
    """
    if (model is None) != (recompute is None):
        raise InvalidInputError("recompute= and model= go together: the model is loaded with each step's weights")

    optimizer = optimizer or optimizer_of(store)
    rules = TorchRules(optimizer, None if model is None else LiveModel(model).devices())
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    instances = [each for each in given if not callable(each) and is_optimizer(each)]
    gradients = None
    if model is not None and recompute is not None:
        gradients = Recomputer(store, model, instances and optimizer_list(instances), recompute, rules).gradients
    return audit_ranks(store, revision, rules, gradients, parse_options(Checks, checks))
