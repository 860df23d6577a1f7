"""Record, restore and audit a JAX run that uses an optax optimizer."""

from collections.abc import Callable
from typing import Any, cast

import jax
import optax

from gradstore.errors import InvalidInputError
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress
from gradstore.recording.auditing import AuditReport, audit_run
from gradstore.recording.collectors import standard_collectors
from gradstore.recording.extras import Extra
from gradstore.recording.options import Checks, Options, parse_options
from gradstore.recording.recorder import Recorder
from gradstore.recording.restoring import restore_with_extras
from gradstore.recording.run import Rules, State
from gradstore.recording.step import Loop, UpdateInputs
from gradstore.store import Store
from gradstore.values.names import Path, unique_names

__all__ = ["JaxRecorder", "audit", "record", "restore"]


class _Tree:
    """Converts between pytrees that have the structure of `template` and flat dicts of named leaves."""

    def __init__(self, template: Any) -> None:
        self._structure: Any
        leaves, self._structure = jax.tree.flatten_with_path(template)
        paths: list[Path] = [tuple(jax.tree_util.keystr((key,), simple=True) for key in path) for path, _ in leaves]
        self._names = unique_names(paths)

    def named(self, tree: Any) -> dict[str, Any]:
        return dict(zip(self._names, self._structure.flatten_up_to(tree), strict=True))

    def rebuilt(self, named: dict[str, Any]) -> Any:
        if unmatched := sorted(named.keys() ^ set(self._names)):
            raise InvalidInputError(f"{unmatched[0]!r} is not in both the run and the given parameters and optimizer")
        return self._structure.unflatten([named[name] for name in self._names])


class _OptaxRules(Rules):
    framework = "jax"

    def __init__(self, params: Any, optimizer: optax.GradientTransformation) -> None:
        super().__init__(self._named_update)
        self.params, self.opt_state = _Tree(params), _Tree(jax.eval_shape(optimizer.init, params))

        def apply(grads: Any, opt_state: Any, params: Any, settings: dict[str, Any]) -> tuple[Any, Any]:
            updates, opt_state = optimizer.update(grads, opt_state, params, **settings)
            return optax.apply_updates(params, updates), opt_state

        self._compiled = jax.jit(apply)

    def apply(self, *arguments: Any) -> tuple[Any, Any]:
        """Weak types are dropped first. Stored arrays have none, so XLA would compile another program for a replay."""
        arguments = jax.tree.map(lambda x: jax.numpy.asarray(x, jax.numpy.result_type(x)), arguments)
        params, opt_state = self._compiled(*arguments)
        return params, opt_state

    def machine(self) -> dict[str, Any]:
        versions = {"jax": jax.__version__, "optax": optax.__version__, "device": jax.devices()[0].device_kind}
        return super().machine() | versions

    def state(self, params: Any, opt_state: Any) -> State:
        return {"weights": self.params.named(params), "buffers": {}, "optimizer": self.opt_state.named(opt_state)}

    def _named_update(self, state: State, gradients: dict[str, Any], settings: Any) -> State:
        params, opt_state = self.params.rebuilt(state["weights"]), self.opt_state.rebuilt(state["optimizer"])
        return self.state(*self.apply(self.params.rebuilt(gradients), opt_state, params, settings))


class JaxRecorder(Recorder):
    """The recorder that `gradstore.jax.record` returns. Call its `update` instead of the optimizer's."""

    def update(self, grads: Any, opt_state: Any, params: Any, **settings: Any) -> tuple[Any, Any]:
        """Run `optimizer.update` and `optax.apply_updates` under jit, and record the step.

        `settings` are passed on to `optimizer.update`. Returns the new `(params, opt_state)`.
        """
        rules = cast(_OptaxRules, self._loop.rules)
        step = self._before_update(UpdateInputs(rules.state(params, opt_state), rules.params.named(grads), settings))
        params, opt_state = rules.apply(grads, opt_state, params, settings)
        self._after_update(step, rules.state(params, opt_state))
        return params, opt_state


def record(
    store: Store, ref: str, params: Any, optimizer: optax.GradientTransformation, opt_state: Any, **options: Any
) -> JaxRecorder:
    """Start recording a run under `ref`, or resume the run that is there, and return the recorder.

    The options are those of `gradstore.recording.record`. Raises ConflictError if `ref` exists and its last step has
    other `params` or another `opt_state`.

        with record(store, "run", params, optimizer, opt_state) as recorder:
            params, opt_state = recorder.update(grads, opt_state, params)
    """
    rules = _OptaxRules(params, optimizer)
    state = rules.state(params, opt_state)
    loop = Loop(state, rules, parse_options(Options, options))
    return JaxRecorder(store, ref, state, loop, standard_collectors(loop))


def restore(
    store: Store,
    revision: Revision,
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    extra: Extra = None,
    approximate: bool = False,
    progress: Progress | None = None,
) -> tuple[Any, Any]:
    """Return `(params, opt_state)` just after a step. Only the structure of the given `params` is used.

    With `extra`, those objects and the global random generators are restored too. `progress(done, total)` is called
    after each replayed step. Raises NoPayloadError if the recorded data does not allow an exact replay, unless
    `approximate` is true.

        params, opt_state = restore(store, "run@77", params, optimizer)
    """
    rules = _OptaxRules(params, optimizer)
    state = restore_with_extras(store, revision, rules, extra, approximate, progress).state
    return rules.params.rebuilt(state["weights"]), rules.opt_state.rebuilt(state["optimizer"])


def audit(
    store: Store,
    revision: Revision,
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    recompute: Callable[[Any, int], Any] | None = None,
    **checks: Any,
) -> AuditReport:
    """Replay the run up to `revision`, and report the first step that does not follow from the one before.

    `recompute(params, step)` returns that step's gradients, given the params before it. The checks are `tolerance`,
    `allow_edits`, `sample` and `progress`; see docs/recording.md. Raises NoPayloadError if the run cannot be replayed.

        assert audit(store, "run", params, optimizer).ok
    """
    rules = _OptaxRules(params, optimizer)

    def gradients(state: State, step: int) -> dict[str, Any]:
        return rules.params.named(recompute(rules.params.rebuilt(state["weights"]), step)) if recompute else {}

    return audit_run(store, revision, rules, recompute and gradients, parse_options(Checks, checks))
