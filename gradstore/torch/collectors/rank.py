"""Collect which rank of a distributed run this process is, and which shards it holds."""

from dataclasses import replace

from gradstore.history.version import Version
from gradstore.recording.capture import Captured
from gradstore.recording.run import State
from gradstore.recording.step import Step
from gradstore.runs.attachments import RANK
from gradstore.torch.loop import TorchCollector
from gradstore.torch.shards import is_dtensor, shard_of


class RankInfo(TorchCollector):
    def start(self, number: int, state: State, head: Version | None) -> None:
        # Ranks that start at different steps give the same number to different updates, so their tokens must differ.
        self._rank = self.loop.rank and replace(self.loop.rank, launch=f"{self.loop.rank.launch}@{number}")

    def record_state(self, step: Step, state: State) -> None:
        rank, live = self._rank, self.loop.live
        if rank and live.sharded:
            tensors = live.weights | live.buffers
            shards = {name: shard_of(each, name) for name, each in tensors.items() if is_dtensor(each)}
            states = (own for each in live.optimizers for own in each.state.values() if isinstance(own, dict))
            keys = {key for own in states for key in own if is_dtensor(own[key])}
            rank = replace(rank, shards=shards, sharded_state=tuple(sorted(keys)))
        if rank:
            step.attach(RANK, Captured(rank.pack()))
