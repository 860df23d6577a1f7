"""Record, restore and audit a JAX run whose optimizer is one of optax's."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from gradstore.errors import InvalidInputError
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress
from gradstore.recording.auditing import AuditReport, audit_run
from gradstore.recording.extras import Extra
from gradstore.recording.options import Checks, Options, keywords
from gradstore.recording.plain import restore_with
from gradstore.recording.recorder import Recorder
from gradstore.recording.run import Rules, State
from gradstore.store import Store
from gradstore.values.names import Path, unique_names

__all__ = ["JaxRecorder", "audit", "record", "restore"]


class _Tree:
    """Turns pytrees of one structure into dicts by name, and back."""

    def __init__(self, template: Any) -> None:
        self._structure: Any
        leaves, self._structure = jax.tree.flatten_with_path(template)
        paths: list[Path] = [tuple(jax.tree_util.keystr((key,), simple=True) for key in path) for path, _ in leaves]
        self._names = unique_names(paths)

    def named(self, tree: Any) -> dict[str, Any]:
        return dict(zip(self._names, self._structure.flatten_up_to(tree), strict=True))

    def rebuilt(self, named: dict[str, Any]) -> Any:
        if odd := sorted(named.keys() ^ set(self._names)):
            raise InvalidInputError(f"{odd[0]!r} is not in both the run and the given parameters and optimizer")
        return self._structure.unflatten([named[name] for name in self._names])


class _OptaxRules(Rules):
    framework = "jax"

    def __init__(self, params: Any, optimizer: optax.GradientTransformation) -> None:
        super().__init__(self._named_update)
        self.params, self.moments = _Tree(params), _Tree(jax.eval_shape(optimizer.init, params))

        def apply(grads: Any, opt_state: Any, params: Any, settings: dict[str, Any]) -> tuple[Any, Any]:
            updates, opt_state = optimizer.update(grads, opt_state, params, **settings)
            return optax.apply_updates(params, updates), opt_state

        self._compiled = jax.jit(apply)

    def apply(self, *arguments: Any) -> tuple[Any, Any]:
        """Stored arrays are never weakly typed, so the live ones must not be: XLA would compile another program."""
        params, opt_state = self._compiled(
            *jax.tree.map(lambda x: jax.numpy.asarray(x, jax.numpy.result_type(x)), arguments)
        )
        return params, opt_state

    def machine(self) -> dict[str, Any]:
        versions = {"jax": jax.__version__, "optax": optax.__version__, "device": jax.devices()[0].device_kind}
        return super().machine() | versions

    def state(self, params: Any, opt_state: Any) -> State:
        return {"weights": self.params.named(params), "buffers": {}, "optimizer": self.moments.named(opt_state)}

    def _named_update(self, state: State, gradients: dict[str, Any], settings: Any) -> State:
        params, opt_state = self.params.rebuilt(state["weights"]), self.moments.rebuilt(state["optimizer"])
        return self.state(*self.apply(self.params.rebuilt(gradients), opt_state, params, settings))


class JaxRecorder(Recorder):
    """What `record` returns."""

    _rules: _OptaxRules

    def update(self, grads: Any, opt_state: Any, params: Any, **settings: Any) -> tuple[Any, Any]:
        """`optimizer.update` and `optax.apply_updates`, compiled and recorded; gives the new params and opt_state."""
        self._begin(self._rules.state(params, opt_state), self._rules.params.named(grads), settings)
        params, opt_state = self._rules.apply(grads, opt_state, params, settings)
        self._end(self._rules.state(params, opt_state))
        return params, opt_state


def record(
    store: Store, ref: str, params: Any, optimizer: optax.GradientTransformation, opt_state: Any, **options: Any
) -> JaxRecorder:
    """Start or resume a run; docs/recording.md has the options."""
    rules = _OptaxRules(params, optimizer)
    return JaxRecorder(store, ref, rules.state(params, opt_state), rules, keywords(Options, options))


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
    """The params and opt_state just after a step. The given `params` lend only their structure."""
    rules = _OptaxRules(params, optimizer)
    state = restore_with(store, revision, rules, extra, approximate, progress).state
    return rules.params.rebuilt(state["weights"]), rules.moments.rebuilt(state["optimizer"])


def audit(
    store: Store,
    revision: Revision,
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    recompute: Callable[[Any, int], Any] | None = None,
    **checks: Any,
) -> AuditReport:
    """Replay the run. `recompute(params, step)` gives that step's gradients from the params before it."""
    rules = _OptaxRules(params, optimizer)

    def gradients(state: State, step: int) -> dict[str, Any]:
        return rules.params.named(recompute(rules.params.rebuilt(state["weights"]), step)) if recompute else {}

    return audit_run(store, revision, rules, recompute and gradients, keywords(Checks, checks))
