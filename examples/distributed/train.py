"""Record a run on several ranks, restore a step, and name the rank that a NaN came from. Needs torch.

torchrun --nproc-per-node 2 examples/distributed/train.py ddp runs.gs
torchrun --nproc-per-node 2 examples/distributed/train.py fsdp runs.gs
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradstore
from gradstore import tensorlogic as tl
from gradstore.torch import audit, record, restore


def main(kind: str, folder: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 1))
    model = fully_shard(model) if kind == "fsdp" else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    torch.manual_seed(rank)

    with gradstore.open(folder) as store:  # the ranks of one machine may share a store
        with record(store, kind, model, optimizer, snapshot_every=5, rank_fingerprints=True):
            for step in range(1, 13):
                x = torch.randn(8, 16)
                if (step, rank) == (11, last):
                    x[3, 7] = float("inf")  # one bad feature, on one rank
                optimizer.zero_grad()
                (model(x) - x[:, :1]).square().mean().backward()
                optimizer.step()

        dist.barrier()  # every rank's steps are on disk
        restore(store, f"{kind}@8", model, optimizer)
        if rank == 0:
            print(audit(store, kind))
            print("the whole gradient:", tl.gather(store, f"{kind}@8")["0.weight"].shape)
            print(*tl.blame(store, kind), sep="\n")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.destroy_process_group()
