import jax
import jax.numpy as jnp
import optax
import pytest

import gradstore
from gradstore.jax import audit, record, restore
from gradstore.recording.weight_digests import differences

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
