import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct

import gradstore
from gradstore.jax import audit, record, restore
from gradstore.recording.weight_digests import differences

pytestmark = pytest.mark.usefixtures("no_warnings")

OPTIMIZERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.02, 100))),
    "injected sgd": optax.inject_hyperparams(optax.sgd)(0.01, momentum=0.9),
    "accumulating lion": optax.MultiSteps(optax.lion(0.01), 3),
}


def initial(seed):
    w = jax.random.normal(jax.random.key(seed), (8, 3))
    return {"layers": [{"w": w, "b": jnp.zeros(3, jnp.bfloat16)}], "scale": jnp.asarray(1.0)}


@jax.jit
@jax.grad
def gradients(params, step):
    x, [layer] = jax.random.normal(jax.random.key(step), (16, 8)), params["layers"]
    return jnp.square(params["scale"] * jnp.tanh(x @ layer["w"] + layer["b"]) - x[:, :3]).mean()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optax_run_restores_audits_and_resumes(store, name):
    optimizer, params = OPTIMIZERS[name], initial(0)
    states = [(params, opt_state := optimizer.init(params))]
    with record(store, "run", params, optimizer, opt_state, snapshot_every=70) as recorder:
        for step in range(1, 101):
            params, opt_state = recorder.update(gradients(params, step), opt_state, params)
            states.append((params, opt_state))
    assert list(store.get("run")) == ["layers/0/b", "layers/0/w", "scale"]
    for step in (69, 100):
        restored = restore(store, f"run@{step}", initial(1), optimizer)
        assert jax.tree.structure(restored) == jax.tree.structure(states[step])
        assert differences(jax.tree.leaves(restored), jax.tree.leaves(states[step])) == {}
    heard = []
    restore(store, "run@72", params, optimizer, progress=lambda *each: heard.append(each))
    assert heard == [(1, 2), (2, 2)]
    with record(store, "run", restored[0], optimizer, restored[1]) as recorder:
        recorder.update(gradients(restored[0], 101), restored[1], restored[0])
    assert audit(store, "run", params, optimizer, recompute=gradients).recomputed == 101
    with pytest.raises(gradstore.InvalidInputError, match="not in both"):
        restore(store, "run", params, optax.adagrad(0.1))


def assert_restores(store, params, optimizer, step, steps=6, **checks):
    """`step(recorder, number, params, opt_state)` returns the next params and state."""
    states = [(params, optimizer.init(params))]
    with record(store, "run", *states[0][:1], optimizer, states[0][1], snapshot_every=4) as recorder:
        for number in range(1, steps + 1):
            states.append(step(recorder, number, *jax.tree.map(lambda each: each, states[-1])))
    for number in (3, steps):
        restored = restore(store, f"run@{number}", params, optimizer)
        assert jax.tree.structure(restored) == jax.tree.structure(states[number])
        for ours, theirs in zip(jax.tree.leaves(restored), jax.tree.leaves(states[number]), strict=True):
            assert (ours.dtype, bool((ours == theirs).all())) == (theirs.dtype, True)
    assert audit(store, "run", params, optimizer, **checks).replayed == steps


def plain_step(recorder, number, params, opt_state):
    return recorder.update(gradients(params, number), opt_state, params)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_typed_key_in_the_state(store, impl):
    optimizer = optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(0, impl=impl)), optax.sgd(0.1))
    assert_restores(store, initial(0), optimizer, plain_step)


@pytest.mark.parametrize("number_type", [float, np.float64, jnp.float32])
def test_a_rate_that_is_set_by_hand_is_a_setting_and_needs_no_snapshot(store, number_type):
    def step(recorder, number, params, opt_state):
        opt_state.hyperparams["learning_rate"] = number_type(0.1 / number)
        return plain_step(recorder, number, params, opt_state)

    assert_restores(store, initial(0), optax.inject_hyperparams(optax.adam)(0.1), step)
    assert [version.step for version in store.log("run") if "snapshot" in version.attachments] == [4, 0]


def test_a_state_that_is_reset_by_hand_is_an_edit(store):
    def step(recorder, number, params, opt_state):
        return plain_step(recorder, number, params, optimizer.init(params) if number == 3 else opt_state)

    assert_restores(store, initial(0), optimizer := optax.adam(0.1), step, allow_edits=True)
    assert audit(store, "run", initial(0), optimizer).kind == "edit"


def test_lookahead(store):
    def step(recorder, number, params, opt_state):
        return recorder.update(gradients(params.fast, number), opt_state, params)

    assert_restores(
        store, optax.LookaheadParams.init_synced(initial(0)), optax.lookahead(optax.adam(0.1), 2, 0.5), step
    )


def test_lbfgs_restores_without_its_function_and_is_audited_with_it(store):
    def loss(params):
        return jnp.square(jnp.tanh(params["w"]) - jnp.arange(3) / 4).sum()

    def step(recorder, _, params, opt_state):
        value, grad = jax.value_and_grad(loss)(params)
        return recorder.update(grad, opt_state, params, value=value, grad=grad, value_fn=loss)

    params, optimizer = {"w": jnp.ones(3)}, optax.lbfgs(memory_size=2)
    assert_restores(store, params, optimizer, step, steps=3, settings={"value_fn": loss})
    with pytest.raises(gradstore.InvalidInputError, match=r"given value_fn=.*settings=\{'value_fn'"):
        audit(store, "run", params, optimizer)


def test_a_switch_is_set_for_the_replay_and_a_key_may_be_a_setting(store):
    def update(updates, state, params, *, key):
        return jax.tree.map(lambda each: each * jax.random.normal(key, each.shape, each.dtype), updates), state

    def step(recorder, number, params, opt_state):
        with jax.threefry_partitionable(False):
            return recorder.update(params, opt_state, params, key=jax.random.key(number))

    assert_restores(store, initial(0), optax.GradientTransformationExtraArgs(lambda _: (), update), step)


@struct.dataclass
class Layer:
    w: jax.Array
    name: str = struct.field(pytree_node=False)


@pytest.mark.parametrize(
    "make", [lambda: nnx.state(nnx.Linear(4, 2, rngs=nnx.Rngs(0))), lambda: [Layer(jnp.ones(2), "a")]]
)
def test_any_registered_pytree_can_be_put_and_recorded(store, make):
    params = make()
    back = store.get(store.put(params), like=params)
    assert jax.tree.structure(back) == jax.tree.structure(params)
    assert differences(jax.tree.leaves(back), jax.tree.leaves(params)) == {}
    optimizer = optax.with_extra_args_support(optax.adam(0.1))
    assert_restores(store, params, optimizer, lambda recorder, _, p, state: recorder.update(p, state, p, grad=p))
