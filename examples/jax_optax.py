"""Record a JAX run with an optax optimizer. Needs the extra `jax`."""

import tempfile

import jax
import optax

import gradstore
from gradstore.jax import audit, record, restore


def loss(params, step):
    x = jax.random.normal(jax.random.key(step), (32, 16))
    return optax.l2_loss(x @ params["w"] + params["b"], x[:, 0]).mean()


params = {"w": jax.numpy.zeros(16), "b": jax.numpy.zeros(())}
optimizer = optax.adam(optax.linear_schedule(0.05, 0, 50))
opt_state, gradient = optimizer.init(params), jax.jit(jax.value_and_grad(loss))

with tempfile.TemporaryDirectory() as folder, gradstore.open(folder) as store:
    with record(store, "run", params, optimizer, opt_state) as recorder:
        for step in range(1, 51):
            value, grads = gradient(params, step)
            params, opt_state = recorder.update(grads, opt_state, params)  # in place of optimizer.update
            recorder.log(loss=value)

    params, opt_state = restore(store, "run@20", params, optimizer)
    print("Adam's count:", opt_state[0].count)
    print(audit(store, "run", params, optimizer))
