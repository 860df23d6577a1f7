"""Record, restore and audit a training run, free of any framework.

A run is a *state* and an `update(state, gradients, settings)` that returns the next one. A state is a dict:
"weights" and optionally "buffers" map names to arrays, and "optimizer" is any value. A NumPy loop calls the
three functions here; `gradstore.torch` and `gradstore.jax` adapt them.
"""

from gradstore.recording.auditing import AuditReport
from gradstore.recording.plain import LoopRecorder, audit, record, restore
from gradstore.recording.restoring import Restored

__all__ = ["AuditReport", "LoopRecorder", "Restored", "audit", "record", "restore"]
