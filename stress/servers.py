"""A real MinIO and a real Kubo, on loopback and with nothing to report to, and a proxy that counts what passes."""

import os
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
BUCKET = "runs"
KEY, SECRET = "test-key-id", "test-secret-key"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def s3_environment(port: int) -> dict[str, str]:
    """With keys and an endpoint, so that the client looks for no others."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_REGION": "us-east-1",
    }


class Server:
    process: subprocess.Popen

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        raise NotImplementedError

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _launch(self, command: list[str], environment: dict[str, str], is_ready: Callable[[], object]) -> None:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, env=os.environ | environment, **quiet)
        end = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < end:
            with suppress(OSError):
                if is_ready():
                    return
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"{command[0]} did not start")


class Minio(Server):
    def __init__(self, folder: Path) -> None:
        self.folder, self.port = folder, free_port()
        (folder / "data" / BUCKET).mkdir(parents=True)

    def start(self) -> None:
        environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self.folder)}
        environment |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        command = ["minio", "server", "--address", f"{HOST}:{self.port}", str(self.folder / "data")]
        health = f"http://{HOST}:{self.port}/minio/health/cluster"
        self._launch(command, environment, lambda: urllib.request.urlopen(health, timeout=5).status == 200)

    def client(self, prefix: str):
        from obstore.store import S3Store

        config = {name.lower(): value for name, value in s3_environment(self.port).items()}
        return S3Store(BUCKET, prefix=prefix, config=config, client_options={"allow_http": True})


class Kubo(Server):
    def __init__(self, folder: Path) -> None:
        self.folder, self.port = folder, free_port()
        self.url = f"ipfs+http://{HOST}:{self.port}"
        self._environment = {"IPFS_PATH": str(folder), "IPFS_TELEMETRY": "off"}
        self.run("init", "--profile=test,autoconf-off,announce-off")
        self.run("config", "Routing.Type", "none")
        addresses = f'{{"API": "/ip4/{HOST}/tcp/{self.port}", "Gateway": [], "Swarm": []}}'
        self.run("config", "--json", "Addresses", addresses)

    def start(self) -> None:
        (self.folder / "api").unlink(missing_ok=True)
        self._launch(["ipfs", "daemon", "--offline"], self._environment, self._answers)

    def run(self, *arguments: object, **options: object) -> bytes:
        """What the command `ipfs` prints."""
        command, environment = ["ipfs", *map(str, arguments)], os.environ | self._environment
        done = subprocess.run(command, env=environment, capture_output=True, timeout=600, check=False, **options)
        if done.returncode:
            raise RuntimeError(done.stderr.decode())
        return done.stdout

    def _answers(self) -> bool:
        version = f"http://{HOST}:{self.port}/api/v0/version"
        return (self.folder / "api").exists() and urllib.request.urlopen(version, b"", timeout=5).status == 200


class Proxy:
    """Passes HTTP on to a loopback port. `edit` may change each piece of an answer, or raise OSError to hang up."""

    def __init__(self, target: int) -> None:
        self._target, self._listener = target, socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.edit: Callable[[bytes], bytes] = lambda data: data
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self.requests: list[str] = []
        self.bytes_up = self.bytes_down = 0

    def __enter__(self) -> "Proxy":
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection((HOST, self._target))
                for source, sink, look in ((client, server, self._up), (server, client, self._down)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=(source, sink, look), daemon=True).start()

    def _pass_on(self, source: socket.socket, sink: socket.socket, look: Callable[[bytes], bytes]) -> None:
        with source, suppress(OSError):
            while data := source.recv(1 << 20):
                sink.sendall(look(data))
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _up(self, data: bytes) -> bytes:
        with self._lock:
            self.bytes_up += len(data)
            if (line := data[:2000].partition(b"\r\n")[0]).endswith(b" HTTP/1.1"):
                self.requests.append(line.decode())
        return data

    def _down(self, data: bytes) -> bytes:
        with self._lock:
            self.bytes_down += len(data)
        return self.edit(data)
