"""A cluster made with `ray start`, as an operator would, but kept to this machine."""

import os
import secrets
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.gpu_access import VISIBLE_GPUS
from tests.processes import is_alive, wait_for

RAY = str(Path(sys.executable).with_name("ray"))


def free_port(in_a_row=1):
    """The first of so many free ports. They lie below the system's ephemeral range, so that they stay free."""
    while True:
        first = 20_000 + secrets.randbelow(10_000)
        with suppress(OSError), ExitStack() as listeners:
            for port in range(first, first + in_a_row):
                listeners.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


class RayNodes(ExitStack):
    """A Ray cluster whose nodes are killed on exit. Any process that connects to it needs `env` as its environment.

    A node may claim up to `fake_gpus` GPUs. Their ids are no real GPU's, so torch finds none on any host.
    """

    def __init__(self, head="127.0.0.1", fake_gpus=0):
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray-")))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses
        self.address = f"{head}:{free_port()}"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "PATH": f"{Path(RAY).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # or other tests starve its actors
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(head != "127.0.0.1")),
            **dict.fromkeys(VISIBLE_GPUS, ",".join(f"GPU-fake-{index}" for index in range(fake_gpus))),
        }

    def start_head(self, *flags, **options):
        port = self.address.split(":")[1]
        return self.start("--head", f"--port={port}", f"--temp-dir={self.home}/t", *flags, **options)

    def start_on_loopback(self, *nodes):
        """Start nodes with these options, the first as the head. `ray start` allows only one node on loopback."""
        common = {"object_store_memory": 10**8, "include_dashboard": False}
        head = nodes[0] | common | {"gcs_server_port": int(self.address.split(":")[1]), "temp_dir": f"{self.home}/t"}
        program = f"""
import signal
from ray.cluster_utils import Cluster
cluster = Cluster()
for node in {[head, *(node | common for node in nodes[1:])]}:
    cluster.add_node(**node)
print("Ray runtime started", flush=True)
signal.pause()
"""
        return self._run(sys.executable, "-c", program)

    def add_node(self, *flags, **options):
        return self.start(f"--address={self.address}", "--dashboard-agent-listen-port=0", *flags, **options)

    def start(self, *flags, prefix=(), command=(RAY, "start")):
        sizes = ("--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0")
        return self._run(*prefix, *command, *flags, "--block", *sizes)

    def _run(self, *command):
        log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        node = psutil.Popen(command, env=self.env, stdout=log, stderr=log)
        self.callback(self.kill, node)

        def started():
            printed = os.pread(log.fileno(), 1 << 20, 0).decode()
            assert node.poll() is None, printed
            return "Ray runtime started" in printed

        wait_for(started)
        return node

    @staticmethod
    def kill(node):
        doomed = [*node.children(recursive=True), node] if node.poll() is None else []
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda: not any(map(is_alive, doomed)))
