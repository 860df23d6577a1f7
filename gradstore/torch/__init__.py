"""Record a PyTorch run with one line, then restore or audit any step bit for bit.

`gradstore.torch.transformers` and `gradstore.torch.lightning` have callbacks for those trainers.
"""

from gradstore.torch.automatic import record_all
from gradstore.torch.inspecting import inputs_at
from gradstore.torch.recorder import TorchRecorder, record
from gradstore.torch.restoring import audit, restore, weights_at

__all__ = ["TorchRecorder", "audit", "inputs_at", "record", "record_all", "restore", "weights_at"]
