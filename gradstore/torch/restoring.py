"""Restore and audit a PyTorch run."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.errors import InvalidInputError
from gradstore.history.revisions import Revision, label
from gradstore.history.walk import Progress
from gradstore.recording import extras, run
from gradstore.recording.auditing import AuditReport, Checks, audit_run
from gradstore.recording.plain import keywords
from gradstore.recording.restoring import Restored, random_state_at, rebuild, resume_data
from gradstore.store import Store
from gradstore.torch.live import LOOSE, Live, members
from gradstore.torch.rules import OptimizerLike, TorchRules, class_name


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
) -> Restored:
    """Put `model` and `optimizer` into their state just after a step. If that cannot be done, neither is touched.

    With `extra`, it is the state that the next iteration starts from. Where the step keeps the state of the
    global random generators, they are set too, unless `rng` is false.
    """
    version, where = run.recorded(store, revision), label(revision)
    live, rules, objects = Live(model, optimizer), TorchRules(optimizer), extras.named_extras(extra)
    environment = run.environment_at(store, version)
    rules.update_in(environment)
    if live.optimizer and not rules.same_class(class_name(live.optimizer), environment["optimizer"]):
        raise InvalidInputError(
            f"{where} was recorded with {environment['optimizer']}, not {class_name(live.optimizer)}"
        )
    is_root = run.SETTINGS not in version.attachments
    resume = resume_data(store, revision, list(objects), rules) if extra is not None or is_root else None
    restored = rebuild(store, revision, rules, approximate, progress)
    state = restored.state
    if resume:
        state["weights"] |= resume["edits"]
    settings = (
        resume["settings"]
        if resume
        else store.get(version, attachment=run.SETTINGS, names="given/*", framework="torch")["given"]
    )
    live.check_fits(state, where)

    live.load_model(state)
    live.load_optimizer(state["optimizer"], settings["groups"])
    if resume:
        extras.load_extras(objects, resume["extra"])
    if rng and (generators := random_state_at(store, version)):
        extras.set_random_state(generators)
        torch.set_rng_state(torch.from_numpy(generators["torch"]))
        if generators["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.from_numpy(generators["cuda"]))
    return restored


def weights_at(
    store: Store,
    revision: Revision,
    *,
    optimizer: OptimizerLike = None,
    approximate: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """The model's `state_dict` just after a step, without the model's code."""
    state = rebuild(store, revision, TorchRules(optimizer), approximate, progress).state
    aliases = run.environment_at(store, run.recorded(store, revision)).get("aliases", {})
    weights = {name: each for name, each in state["weights"].items() if not name.startswith(LOOSE)}
    return weights | {name: weights[first] for name, first in aliases.items()} | dict(state["buffers"])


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
        return {name: each for name, each in found.items() if each is not None and name in trained}

    return audit_run(store, revision, TorchRules(optimizer), recompute and gradients, keywords(Checks, checks))
