"""Run two_ranks.py under `torchrun`, on loopback. The ranks are forked, so that all is imported only once."""

import socket
import sys

import torch.distributed as dist
from torch.distributed import run

from tests.torch import two_ranks

if __name__ == "__main__":
    # Left alone, torchrun's rendezvous listens on every interface, whatever its address. It shares this server.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    run.main([*addresses, "--nproc-per-node=2", "--start-method=fork", "--run-path", two_ranks.__file__, *sys.argv[1:]])
