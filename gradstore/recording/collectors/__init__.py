"""The collectors that every framework uses, one to a file. `gradstore.recording.step` defines their interface."""

from gradstore.recording.collectors.buffers import Buffers
from gradstore.recording.collectors.draws import Draws
from gradstore.recording.collectors.edits import Edits
from gradstore.recording.collectors.environment import Environment
from gradstore.recording.collectors.gradients import Gradients
from gradstore.recording.collectors.optimizer_state import OptimizerState
from gradstore.recording.collectors.resume import Resume
from gradstore.recording.collectors.self_check import SelfCheck
from gradstore.recording.collectors.settings import Settings
from gradstore.recording.collectors.snapshot import Snapshot
from gradstore.recording.collectors.unselected_weights import UnselectedWeights
from gradstore.recording.collectors.weight_digests import WeightDigests
from gradstore.recording.loop import Loop
from gradstore.recording.step import Collector


def standard_collectors(loop: Loop, *tape: Collector) -> list[Collector]:
    """In calling order. Looking for edits may wait for the GPU, so that comes before `Gradients` queues its copies."""
    digests = WeightDigests(loop)
    edits, unselected, optimizer = Edits(loop, digests), UnselectedWeights(loop), OptimizerState(loop)
    inputs = [edits, unselected, optimizer, *tape, Gradients(loop), Settings(loop), Draws(loop)]
    results = [digests, Buffers(loop, digests), Environment(loop), Snapshot(loop)]
    return [SelfCheck(loop), *inputs, *results, Resume(loop, edits, unselected, optimizer)]
