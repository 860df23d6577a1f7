"""Restore and audit a PyTorch run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from gradstore.recording import ranks as by_rank
from gradstore.recording.auditing import AuditReport
from gradstore.recording.options import Checks, keywords
from gradstore.recording.restoring import Restored, random_state_at, resume_data
from gradstore.runs.ranks import Rank, rank_of
from gradstore.store import Store
from gradstore.torch import shards
from gradstore.torch.device import generators, placement
from gradstore.torch.live import LOOSE, Live, members
from gradstore.torch.ranks import Ranks, is_running, team_in, team_of
from gradstore.torch.rules import OptimizerLike, TorchRules, class_name

_MODEL_PARTS: tuple[Part, ...] = ("weights", "buffers")


@torch.inference_mode(False)  # or the optimizer could not update the state that it is given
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
    """Put `model` and `optimizer` into their state just after a step. If that cannot be done, neither is touched.

    With `extra`, it is the state that the next iteration starts from. Where the step keeps the state of the
    global random generators, they are set too, unless `rng` is false.

    In a run of several ranks, each gets its own state. For a sharded model every rank must make this call.
    """
    team, live = team_of(model, ranks, group), Live(model, optimizer)

    def prepare(own: Revision) -> _Plan:
        return _plan(store, own, live, extra, approximate, progress)

    if team and team.sharded:
        number, world = team.number, team.world
        plan, found = team.together(
            lambda: prepare(by_rank.own_shards(store, revision, number, world)),
            lambda plan: (plan.restored.step, plan.rank and plan.rank.launch),
        )
        by_rank.check_same_step(revision, found)
    else:
        if not team and ranks != "single" and is_running():  # DDP may wrap the model only after this
            team = team_in(group, sharded=False)
        plan = prepare(by_rank.own_replica(store, revision, *(team[:2] if team else (0, 1))))

    live.load_model(plan.restored.state)
    sharded_state = plan.rank.sharded_state if plan.rank else ()
    live.load_optimizer(plan.restored.state["optimizer"], plan.groups, plan.environment, sharded_state)
    extras.load_extras(extras.named_extras(extra), plan.extras)
    if rng and plan.generators:
        extras.set_random_state(plan.generators)
        layouts = plan.environment["layouts"]
        generators.load(
            plan.generators, {layouts[name][0]: each for name, each in live.devices().items() if name in layouts}
        )
    return plan.restored


@dataclass(frozen=True)
class _Plan:
    """All that a restore will load, read and checked."""

    restored: Restored
    environment: dict[str, Any]
    groups: list[dict[str, Any]]
    extras: dict[str, Any]
    generators: dict[str, Any] | None
    rank: Rank | None


def _plan(
    store: Store, revision: Revision, live: Live, extra: extras.Extra, approximate: bool, progress: Progress | None
) -> _Plan:
    version, where = run.recorded(store, revision), label(revision)
    rules, objects = TorchRules(live.optimizer, live.devices()), extras.named_extras(extra)
    environment = run.environment_at(store, version)
    rules.update_in(environment)
    if live.optimizer and not rules.same_class(class_name(live.optimizer), environment["optimizer"]):
        raise InvalidInputError(
            f"{where} was recorded with {environment['optimizer']}, not {class_name(live.optimizer)}"
        )
    is_root = run.SETTINGS not in version.attachments
    resume = resume_data(store, revision, list(objects), rules) if extra is not None or is_root else None
    restored = by_rank.rebuild_own(store, revision, rules, approximate, progress)
    if resume:
        restored.state["weights"] |= resume["edits"]
    settings = (
        resume["settings"]
        if resume
        else store.get(version, attachment=run.SETTINGS, names="given/*", framework="torch")["given"]
    )
    rank = rank_of(version)
    live.check_fits(restored.state, where)
    live.check_shards(rank.shards if rank else {}, where)
    kept = resume["extra"] if resume else {}
    states = {  # a module copies a state to its own tensors, and other objects may keep the tensors that they are given
        name: kept[name] if isinstance(each, nn.Module) else placement.placed_like(kept[name], each.state_dict())
        for name, each in objects.items()
    }
    return _Plan(restored, environment, settings["groups"], states, random_state_at(store, version), rank)


def weights_at(
    store: Store,
    revision: Revision,
    *,
    optimizer: OptimizerLike = None,
    approximate: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """The model's `state_dict` just after a step, on the CPU and without the model's code.

    The steps since the snapshot are replayed on the kind of device that recorded them. A sharded run gives whole
    tensors.
    """

    def rebuilt(own: Revision) -> run.State:
        return by_rank.rebuild_own(store, own, TorchRules(optimizer), approximate, progress).state

    if found := shard_members(store, revision):
        states, versions = [(each.rank, rebuilt(each.where)) for each in found], [each.version for each in found]
        weights, buffers = (
            assemble([(rank, state[part]) for rank, state in states], part, label(revision), "torch")
            for part in _MODEL_PARTS
        )
    else:
        state, versions = rebuilt(revision), [run.recorded(store, revision)]
        weights, buffers = state["weights"], state["buffers"]
    aliases = {
        name: first for each in versions for name, first in run.environment_at(store, each).get("aliases", {}).items()
    }
    own = {name: each for name, each in weights.items() if not name.startswith(LOOSE)}
    return own | {name: weights[first] for name, first in aliases.items()} | dict(buffers)


def audit(
    store: Store,
    revision: Revision,
    *,
    optimizer: OptimizerLike = None,
    model: nn.Module | None = None,
    recompute: Callable[[nn.Module, int], object] | None = None,
    **checks: Any,
) -> AuditReport:
    """Replay the whole run. Without `recompute`, this proves that it is consistent, not that it is honest.

    `recompute(model, step)` gets `model` as it was before that step, and runs the step's backward pass on your
    data. An optimizer outside `torch.optim` must be passed, as its class or an instance.
    Checks: `tolerance`, `allow_edits`, `sample` and `progress`.

    A sharded run is audited rank by rank; of a replica, rank 0's run is audited, and the replica held against it.
    """
    if (model is None) != (recompute is None):
        raise InvalidInputError("recompute= and model= go together: the model is loaded with each step's weights")

    def gradients(state: run.State, step: int) -> dict[str, Any]:
        assert model is not None and recompute is not None  # noqa: PT018
        live = Live(model, optimizer if isinstance(optimizer, Optimizer) else None)
        live.check_fits(state, label(revision))
        live.load_model(state)
        for weight in live.weights.values():
            weight.grad = None
        with torch.enable_grad():
            given = recompute(model, step)
        groups = store.get(f"{label(revision)}@{step}", attachment=run.SETTINGS, names="given/*")["given"]["groups"]
        trained = {name for group in groups for name in members(group)}
        found = given if isinstance(given, Mapping) else {name: each.grad for name, each in live.weights.items()}
        return {name: shards.local(each) for name, each in found.items() if each is not None and name in trained}

    rules = TorchRules(optimizer, None if model is None else Live(model, None).devices())
    return by_rank.audit_ranks(store, revision, rules, recompute and gradients, keywords(Checks, checks))
