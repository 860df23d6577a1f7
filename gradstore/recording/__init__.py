"""Record, restore and audit a training run, independently of any framework.

A run is a *state* plus a function `update(state, gradients, settings)` that returns the next state. A state is a dict:
"weights" and the optional "buffers" map names to arrays, and the optional "optimizer" is any value. A NumPy loop calls
the three functions of this package directly; `gradstore.torch` and `gradstore.jax` adapt them to those frameworks.
"""

from gradstore.recording.auditing import AuditReport
from gradstore.recording.plain import LoopRecorder, audit, record, restore
from gradstore.recording.restoring import Restored

__all__ = ["AuditReport", "LoopRecorder", "Restored", "audit", "record", "restore"]
