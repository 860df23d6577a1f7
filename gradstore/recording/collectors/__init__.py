"""The collectors that every framework uses, one to a file. `gradstore.recording.step` defines their interface."""

from gradstore.recording.collectors.buffers import Buffers
from gradstore.recording.collectors.edits import Edits
from gradstore.recording.collectors.environment import Environment
from gradstore.recording.collectors.gradients import Gradients
from gradstore.recording.collectors.resume import Resume
from gradstore.recording.collectors.settings import Settings
from gradstore.recording.collectors.snapshot import Snapshot
from gradstore.recording.collectors.weight_digests import WeightDigests
from gradstore.recording.step import Collector, Loop


def standard_collectors(loop: Loop) -> list[Collector]:
    """In calling order. `Edits` may wait for the GPU, so it runs before `Gradients` queues its copies there."""
    digests = WeightDigests(loop)
    edits, buffers = Edits(loop, digests), Buffers(loop, digests)
    resume = Resume(loop, edits)
    return [edits, Gradients(loop), Settings(loop), digests, buffers, Environment(loop), Snapshot(loop), resume]
