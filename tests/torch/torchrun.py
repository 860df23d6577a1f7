"""Run two_ranks.py, or with -m a module, under `torchrun` on loopback. Forked ranks need to import nothing again."""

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
    forked = ["--start-method=fork", "--run-path", two_ranks.__file__]
    run.main([*addresses, "--nproc-per-node=2", *([] if sys.argv[1] == "-m" else forked), *sys.argv[1:]])
