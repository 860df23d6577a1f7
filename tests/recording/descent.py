"""A NumPy training loop whose every state can be computed again, to check what a store restores."""

import numpy as np

from gradstore import recording


def descend(state, gradients, settings):
    return {"weights": {"w": state["weights"]["w"] - gradients["w"] / 8}}


class Descent:
    def __init__(self, size=16, seed=0):
        self.size, self.seed = size, seed
        self.states = [{"weights": {"w": self.noise(0)}}]

    def noise(self, step):
        return np.random.default_rng([self.seed, step]).standard_normal(self.size, np.float32)

    def record(self, store, ref="run", **options):
        self.recorder = recording.record(store, ref, self.states[-1], descend, **options)
        return self.recorder

    def train(self, steps, after=lambda: None):
        for _ in range(steps):
            self.states.append(self.recorder.update(self.states[-1], {"w": self.noise(len(self.states))}))
            after()

    def assert_restores(self, store, steps, ref="run"):
        for step in steps:
            restored = recording.restore(store, f"{ref}@{step}", descend).state
            assert restored["weights"]["w"].tobytes() == self.states[step]["weights"]["w"].tobytes()
