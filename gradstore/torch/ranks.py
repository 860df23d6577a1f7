"""Find out which ranks train a model together, and how."""

import gc
import secrets
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.runs.ranks import Rank
from gradstore.torch import shards

T = TypeVar("T")

Ranks = Literal["auto", "replicated", "sharded", "single"]


class Team(NamedTuple):
    """This process, among those that train one model."""

    number: int
    world: int
    sharded: bool
    group: Any

    def rank(self, run: str) -> Rank:
        """The first rank to ask leaves a token in the rendezvous's key-value store. None waits for another."""
        board = dist.distributed_c10d._get_default_store()
        first = dist.get_global_rank(self.group, 0) if self.group else 0  # several groups may use one name
        launch = board.compare_set(f"gradstore/{first}/{run}", "", secrets.token_hex(8)).decode()
        return Rank(self.number, self.world, self.sharded, launch)

    def together(self, work: Callable[[], T], summary: Callable[[T], object]) -> tuple[T, list[Any]]:
        """A collective: the result of `work` and each rank's `summary` of its own, or an error on every rank."""
        outcomes: list[Any] = [None] * self.world
        try:
            result = work()
        except Exception as error:
            kind = type(error) if isinstance(error, GradStoreError) else GradStoreError
            dist.all_gather_object(outcomes, (kind(f"on rank {self.number}: {error}"), None), self.group)
            raise
        dist.all_gather_object(outcomes, (None, summary(result)), self.group)
        for failure, _ in outcomes:
            if failure:
                raise failure
        return result, [each for _, each in outcomes]


def check_ranks(ranks: object) -> None:
    if ranks not in get_args(Ranks):
        raise InvalidInputError(f"ranks must be one of {', '.join(map(repr, get_args(Ranks)))}, not {ranks!r}")


def team_of(model: nn.Module, ranks: Ranks, group: Any) -> Team | None:
    """None for a process that trains alone."""
    check_ranks(ranks)
    if not isinstance(model, nn.Module) or not is_running():
        return None
    if any(
        isinstance(each, shards.loaded("torch.distributed.fsdp", "FullyShardedDataParallel"))
        for each in model.modules()
    ):
        raise InvalidInputError("FullyShardedDataParallel hides its shards in flat buffers; use `fully_shard` (FSDP2)")
    has_shards = bool(shards.fsdp_modules(model)) or any(map(shards.is_dtensor, model.parameters()))
    if has_shards and ranks in ("replicated", "single"):
        raise InvalidInputError(f"ranks={ranks!r} does not fit a model whose weights are sharded; leave it out")
    if has_shards or ranks == "sharded":
        return team_in(group, sharded=True)
    wrapper = None if ranks == "single" else _wrapper_of(model)
    if not wrapper and ranks != "replicated":
        return None
    team = team_in(wrapper.process_group if wrapper and group is None else group, sharded=False)
    return team if team.world > 1 else None


def team_in(group: Any, sharded: bool) -> Team:
    if not isinstance(group, dist.ProcessGroup | None):
        raise InvalidInputError(f"group must be a process group that this rank is in, not {group!r}")
    return Team(dist.get_rank(group), dist.get_world_size(group), sharded, group)


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def warn_if_one_of_several(ref: str) -> None:
    if is_running() and dist.get_rank():
        warnings.warn(
            f"rank {dist.get_rank()} records {ref!r} as a run of its own, since its model is under neither DDP nor "
            "FSDP yet; wrap it first, or say how the ranks share it with ranks='replicated', 'sharded' or 'single'",
            stacklevel=4,
        )


def _wrapper_of(model: nn.Module) -> Any:
    """Trainers, and many scripts, hand over the inner module, which does not know its wrapper."""
    trained = {id(each) for each in model.parameters() if each.requires_grad}
    for candidates in (model.modules, gc.get_objects):
        for each in candidates():
            is_wrapper = issubclass(type(each), DistributedDataParallel) and "reducer" in vars(each)
            if is_wrapper and trained <= set(map(id, each.parameters())):
                return each
    return None
