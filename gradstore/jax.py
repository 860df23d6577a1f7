"""Record, restore and audit a JAX run that uses an optax optimizer."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar, cast

import jax
import numpy as np
import optax

from gradstore.errors import InvalidInputError
from gradstore.history.revisions import Revision
from gradstore.history.version import Version
from gradstore.history.walk import Progress
from gradstore.recording.auditing import AuditReport, audit_run
from gradstore.recording.collectors import standard_collectors
from gradstore.recording.extras import Extra
from gradstore.recording.loop import Loop, UpdateInputs
from gradstore.recording.objects import MISSING, Objects, kind_of, tagged
from gradstore.recording.options import Checks, Options, parse_options
from gradstore.recording.recorder import Recorder
from gradstore.recording.restoring import restore_with_extras
from gradstore.recording.run import Rules, State
from gradstore.recording.surroundings import Surroundings
from gradstore.store import Store
from gradstore.values.names import Path, unique_names

__all__ = ["JaxRecorder", "audit", "record", "restore"]

T = TypeVar("T")


_SWITCHES = ("jax_default_matmul_precision", "jax_threefry_partitionable", "jax_default_prng_impl")


class _JaxObjects(Objects):
    keeps_numpy = False

    def describe_object(self, value: Any, parents: tuple[int, ...]) -> Any:
        return _stored_leaf(value) if _is_key(value) else super().describe_object(value, parents)

    def rebuild_tagged(self, kind: str, fields: Mapping[str, Any], template: Any) -> Any:
        if kind == "key":
            return jax.random.wrap_key_data(fields["data"], impl=fields["name"])
        return super().rebuild_tagged(kind, fields, template)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float | complex)


def _stored_leaf(leaf: Any) -> Any:
    return tagged("key", name=str(jax.random.key_impl(leaf)), data=jax.random.key_data(leaf)) if _is_key(leaf) else leaf


def _strongly_typed(tree: Any) -> Any:
    """Stored arrays have no weak types, so XLA would otherwise compile another program for a replay."""
    return jax.tree.map(lambda x: x if _is_key(x) else jax.numpy.asarray(x, jax.numpy.result_type(x)), tree)


class _Tree:
    """Converts between pytrees that have the structure of `template` and flat dicts of named leaves."""

    def __init__(self, template: Any) -> None:
        self.structure: Any
        leaves, self.structure = jax.tree.flatten_with_path(template)
        paths: list[Path] = [tuple(jax.tree_util.keystr((key,), simple=True) for key in path) for path, _ in leaves]
        self.names = unique_names(paths)

    def named(self, tree: Any) -> dict[str, Any]:
        return dict(zip(self.names, map(_stored_leaf, self.structure.flatten_up_to(tree)), strict=True))

    def rebuilt(self, named: dict[str, Any]) -> Any:
        if unmatched := sorted(named.keys() ^ set(self.names)):
            raise InvalidInputError(f"{unmatched[0]!r} is not in both the run and the given parameters and optimizer")
        return self.structure.unflatten([_JaxObjects().rebuild(named[name]) for name in self.names])


class _OptaxRules(Rules):
    framework = "jax"
    objects = _JaxObjects

    def __init__(
        self, params: Any, optimizer: optax.GradientTransformation, settings: Mapping[str, Any] | None = None
    ) -> None:
        """`settings` has the arguments of `optimizer.update` that a store cannot hold, such as `value_fn`."""
        super().__init__(self._named_update)
        self.params, self.opt_state = _Tree(params), _Tree(jax.eval_shape(optimizer.init, params))
        # With `optax.lookahead`, the gradients have the structure of only the fast parameters.
        self._gradients = [self.params, *([_Tree(params.fast)] if isinstance(params, optax.LookaheadParams) else [])]
        self._optimizer, self._settings, self._compiled = optimizer, settings or {}, jax.jit(self._apply)

    def _apply(self, grads: Any, opt_state: Any, params: Any, settings: dict[str, Any], **constants: Any) -> Any:
        updates, opt_state = self._optimizer.update(grads, opt_state, params, **settings, **constants)
        return optax.apply_updates(params, updates), opt_state

    def apply(self, grads: Any, opt_state: Any, params: Any, settings: dict[str, Any]) -> tuple[Any, Any]:
        """A function among the settings is traced again at each step, because it may close over a new batch."""
        constants = {key: each for key, each in settings.items() if not all(map(_is_numeric, jax.tree.leaves(each)))}
        arrays = {key: each for key, each in settings.items() if key not in constants}
        compiled = jax.jit(partial(self._apply, **constants)) if constants else self._compiled
        params, opt_state = compiled(*_strongly_typed((grads, opt_state, params, arrays)))
        return params, opt_state

    def machine(self) -> dict[str, Any]:
        versions = {"jax": jax.__version__, "optax": optax.__version__, "device": jax.devices()[0].device_kind}
        return super().machine() | versions

    def reproduce(self, environment: Mapping[str, Any], work: Callable[[], T]) -> T:
        with ExitStack() as entered:
            for name, value in environment.get("switches", {}).items():
                if name in _SWITCHES and value != getattr(jax.config, name):
                    entered.enter_context(getattr(jax, name.removeprefix("jax_"))(value))
            return work()

    def is_setting(self, entry: str) -> bool:
        return "hyperparams" in entry.split("/")  # of `optax.inject_hyperparams`

    def state(self, params: Any, opt_state: Any) -> State:
        optimizer_state = self.opt_state.named(opt_state)
        for name, each in optimizer_state.items():  # a rate that was set by hand may be a number of any type
            optimizer_state[name] = _strongly_typed(each) if self.is_setting(name) else each
        return {"weights": self.params.named(params), "buffers": {}, "optimizer": optimizer_state}

    def named_gradients(self, grads: Any) -> dict[str, Any]:
        is_like_params = jax.tree.structure(grads) == self.params.structure
        return self._gradients[0 if is_like_params else -1].named(grads)

    def _rebuilt_gradients(self, named: dict[str, Any]) -> Any:
        return self._gradients[0 if named.keys() == set(self.params.names) else -1].rebuilt(named)

    def stored_setting(self, value: Any) -> Any:
        """A setting that is neither plain data nor shaped like the gradients is left out."""
        structure = jax.tree.structure(value)
        is_data = all(_is_numeric(each) or isinstance(each, str) for each in jax.tree.leaves(value))
        if is_data and _has_plain_containers(structure):
            return jax.tree.map(_stored_leaf, value)
        if is_data and structure == self._gradients[-1].structure:
            return tagged("gradients", named=self.named_gradients(value))
        return tagged("unknown")

    def _rebuilt_setting(self, key: str, stored: Any) -> Any:
        if kind_of(stored) == "gradients":
            return self._rebuilt_gradients(stored["named"])
        if (value := _JaxObjects().rebuild(stored, self._settings.get(key, MISSING))) is MISSING:
            raise InvalidInputError(
                f"the updates were given {key}=, which a store cannot hold; pass it as settings={{{key!r}: ...}}"
            )
        return value

    def _named_update(self, state: State, gradients: dict[str, Any], settings: Any) -> State:
        params, opt_state = self.params.rebuilt(state["weights"]), self.opt_state.rebuilt(state["optimizer"])
        settings = {key: self._rebuilt_setting(key, each) for key, each in settings.items()}
        return self.state(*self.apply(self._rebuilt_gradients(gradients), opt_state, params, settings))


def _has_plain_containers(structure: Any) -> bool:
    is_plain = not (node := structure.node_data()) or node[0] in (dict, list, tuple, type(None))
    return is_plain and all(map(_has_plain_containers, structure.children()))


def _is_replayable(settings: Mapping[str, Any]) -> bool:
    return "unknown" not in map(kind_of, settings.values())


class _JaxLoop(Loop):
    def read_environment(self) -> dict[str, Any]:
        return {"switches": {name: getattr(jax.config, name) for name in _SWITCHES}}

    def runs_user_code(self, settings: Any) -> bool:
        return False  # a compiled update runs no Python

    def arrangement(self, settings: Any) -> Hashable:
        return tuple(settings) if _is_replayable(settings) else None

    def surroundings(self) -> Surroundings:
        return Surroundings((), Objects())


class JaxRecorder(Recorder):
    """The recorder that `gradstore.jax.record` returns. Call its `update` instead of the optimizer's."""

    def update(self, grads: Any, opt_state: Any, params: Any, **settings: Any) -> tuple[Any, Any]:
        """Run `optimizer.update` and `optax.apply_updates` under jit, and record the step.

        `settings` are passed on to `optimizer.update`. If one is a function, such as the `value_fn` of `optax.lbfgs`,
        the step gets a snapshot, so that a restore does not need it. Returns the new `(params, opt_state)`.
        """
        rules = cast(_OptaxRules, self._loop.rules)
        if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(grads)):
            self._loop.warn("recorder.update() records nothing inside jit; jit the gradients, and call it outside")
            return rules.apply(grads, opt_state, params, settings)
        stored = {key: rules.stored_setting(each) for key, each in settings.items()}
        step = self._before_update(
            lambda: UpdateInputs(rules.state(params, opt_state), rules.named_gradients(grads), stored)
        )
        step.breaks_replay |= not _is_replayable(stored)
        updated = rules.apply(grads, opt_state, params, settings)
        self._after_update(step, lambda: rules.state(*updated))
        return updated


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
    loop = _JaxLoop(state, rules, parse_options(Options, options))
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
    after each replayed step. Raises NoPayloadError if the recorded data does not allow an exact replay, and
    ReplayError if the replay gives other bits, unless `approximate` is true.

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
    settings: Mapping[str, Any] | None = None,
    **checks: Any,
) -> AuditReport:
    """Replay the run up to `revision`, and report the first step that does not follow from the one before.

    `recompute(params, step)` returns that step's gradients, given the params before it. `settings` has the arguments
    of the update that a store cannot hold, such as `value_fn`. The checks are `tolerance`, `allow_edits`, `sample` and
    `progress`; see docs/recording.md. Raises NoPayloadError if the run cannot be replayed.

        assert audit(store, "run", params, optimizer).ok
    """
    rules = _OptaxRules(params, optimizer, settings)

    def gradients(state: State, version: Version) -> dict[str, Any]:
        assert recompute
        return rules.named_gradients(recompute(rules.params.rebuilt(state["weights"]), version.step))

    return audit_run(store, revision, rules, recompute and gradients, parse_options(Checks, checks))
