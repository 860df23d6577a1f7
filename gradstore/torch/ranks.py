"""Find out which ranks train a model together, and whether they replicate or shard it."""

import gc
import secrets
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import torch.distributed as dist
from torch import nn

from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.runs.ranks import Rank
from gradstore.torch import compat, shards

T = TypeVar("T")

Ranks = Literal["auto", "replicated", "sharded", "single"]


class Membership(NamedTuple):
    """This process's position in the process group that trains one model."""

    number: int
    world: int
    sharded: bool
    group: Any

    def rank(self, run: str) -> Rank:
        """The first rank to call this writes the launch token to the rendezvous store. No rank waits for another."""
        first = dist.get_global_rank(self.group, 0) if self.group else 0  # several groups may use the same run name
        launch = compat.rendezvous_store().compare_set(f"gradstore/{first}/{run}", "", secrets.token_hex(8))
        return Rank(self.number, self.world, self.sharded, launch.decode())

    def on_all_ranks(self, work: Callable[[], T], summarize: Callable[[T], object]) -> tuple[T, list[Any]]:
        """A collective. Returns this rank's result and every rank's summary; if `work` fails anywhere, all raise."""
        outcomes: list[Any] = [None] * self.world
        try:
            result = work()
        except Exception as error:
            kind = type(error) if isinstance(error, GradStoreError) else GradStoreError
            dist.all_gather_object(outcomes, (kind(f"on rank {self.number}: {error}"), None), self.group)
            raise
        dist.all_gather_object(outcomes, (None, summarize(result)), self.group)
        for failure, _ in outcomes:
            if failure:
                raise failure
        return result, [summary for _, summary in outcomes]


def check_ranks(ranks: object) -> None:
    if ranks not in get_args(Ranks):
        raise InvalidInputError(f"ranks must be one of {', '.join(map(repr, get_args(Ranks)))}, not {ranks!r}")


def find_membership(model: nn.Module, ranks: Ranks, group: Any) -> Membership | None:
    """None for a process that trains `model` alone."""
    check_ranks(ranks)
    if not isinstance(model, nn.Module) or not is_distributed():
        return None
    fsdp1 = shards.class_if_imported("torch.distributed.fsdp", "FullyShardedDataParallel")
    if any(isinstance(each, fsdp1) for each in model.modules()):
        raise InvalidInputError("FullyShardedDataParallel hides its shards in flat buffers; use `fully_shard` (FSDP2)")
    has_shards = bool(shards.fsdp_modules(model)) or any(map(shards.is_dtensor, model.parameters()))
    if has_shards and ranks in ("replicated", "single"):
        raise InvalidInputError(f"ranks={ranks!r} does not fit a model whose weights are sharded; leave it out")
    if has_shards or ranks == "sharded":
        return membership_in(group, sharded=True)
    wrapper = None if ranks == "single" else _find_ddp_wrapper(model)
    if not wrapper and ranks != "replicated":
        return None
    membership = membership_in(wrapper.process_group if wrapper and group is None else group, sharded=False)
    return membership if membership.world > 1 else None


def membership_in(group: Any, sharded: bool) -> Membership:
    if not isinstance(group, dist.ProcessGroup | None):
        raise InvalidInputError(f"group must be a process group that this rank is in, not {group!r}")
    return Membership(dist.get_rank(group), dist.get_world_size(group), sharded, group)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def warn_if_distributed(ref: str) -> None:
    if is_distributed() and dist.get_rank():
        warnings.warn(
            f"rank {dist.get_rank()} records {ref!r} as a run of its own, since its model is under neither DDP nor "
            "FSDP yet; wrap it first, or say how the ranks share it with ranks='replicated', 'sharded' or 'single'",
            stacklevel=4,
        )


def _find_ddp_wrapper(model: nn.Module) -> Any:
    """Trainers and many scripts pass the inner module, which has no link to its wrapper, so the heap is searched."""
    trained = {id(each) for each in model.parameters() if each.requires_grad}
    for candidates in (model.modules, gc.get_objects):
        for each in candidates():
            if compat.is_initialized_ddp(each) and trained <= set(map(id, each.parameters())):
                return each
    return None
