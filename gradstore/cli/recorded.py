"""What `restore` and `audit` share. The other verbs start faster without the recording layer."""

import gradstore
from gradstore.analysis.ranks import any_rank
from gradstore.recording import run
from gradstore.values import frameworks


def is_torch_run(store: gradstore.Store, revision: str) -> bool:
    """Whether following the run takes PyTorch, which then must be installed."""
    version = run.recorded(store, any_rank(store, revision))
    is_torch = bool(run.environment_at(store, version)["framework"] == "torch")
    if is_torch:
        frameworks.builder("torch")
    return is_torch
