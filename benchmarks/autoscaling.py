"""Autoscaling under Ray's autoscaler, whose nodes are processes on this machine. Prints each change of either.

Shoal may have three workers, and Ray only two nodes. So the third worker waits until the load ends and it is retired.
"""

import asyncio
import json
import os
import secrets
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from tiny_server import serving, write_model

from shoal import Client, SamplingParams

NUM_CLIENTS, MAX_NODES, IDLE_SECONDS = 12, 2, 10
FLAGS = "--max-workers 3 --max-num-seqs 2 --upscale-delay 2 --downscale-delay 5 --kv-max-tokens 16384"
PARAMS = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, logprobs=1)


def autoscaler_config(address: str) -> dict[str, object]:
    """A head without CPUs, and nodes of one CPU from Ray's fake provider."""
    # The provider's own type, fake_multinode, needs a file of defaults that Ray's wheel lacks.
    provider = {
        "type": "external",
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "gcs_address": address,
        "head_node_id": FAKE_HEAD_NODE_ID,
        **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True),
    }
    node = {"resources": {"CPU": 1, "object_store_memory": 10**8}, "max_workers": MAX_NODES, "node_config": {}}
    head = {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}}
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "benchmark",
        "provider": provider,
        "available_node_types": {"ray.head.default": head, "cpu": node | {"min_workers": 0}},
        "head_node_type": "ray.head.default",
        "max_workers": MAX_NODES,
        "idle_timeout_minutes": IDLE_SECONDS / 60,
        "upscaling_speed": 1.0,
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        **{key: {} for key in ("auth", "docker", "file_mounts")},
        **{f"{name}_commands": [] for name in commands},
    }


@contextmanager
def autoscaling_cluster(home: Path) -> Iterator[tuple[str, psutil.Popen]]:
    """Start a head on loopback, and give its address and process. This process's children can then join it.

    `ray.cluster_utils.AutoscalingCluster` does the same, but first stops every Ray process of the machine.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (home / "autoscaling.json").write_text(json.dumps(autoscaler_config(f"127.0.0.1:{port}")))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses
    # Without aiohttp, Ray counts as a minimal installation, whose nodes start sooner.
    (home / "aiohttp.py").write_text("raise ModuleNotFoundError('aiohttp')")
    os.environ.update(HOME=str(home), RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_worker_niceness="0")
    env = os.environ | {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    env |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
    flags = f"--port={port} --temp-dir={home}/t --autoscaling-config={home}/autoscaling.json --num-cpus=0 --num-gpus=0"
    flags += " --include-dashboard=false --object-store-memory=100000000 --min-worker-port=0 --max-worker-port=0"
    command = [str(Path(sys.executable).with_name("ray")), "start", "--head", "--block", *flags.split()]
    with (log := home / "head.log").open("w") as output:
        head = psutil.Popen(command, env=env | {"PYTHONPATH": str(home)}, stdout=output, stderr=output)
    try:
        while "Ray runtime started" not in log.read_text():
            assert head.poll() is None, log.read_text()
            time.sleep(0.2)
        yield f"127.0.0.1:{port}", head
    finally:
        for process in [*head.children(recursive=True), head] if head.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def num_added_nodes(head: psutil.Popen) -> int:
    own = {process.pid for process in head.children(recursive=True)}
    return sum(each.pid in own and each.info["name"] == "raylet" for each in psutil.process_iter(["name"])) - 1


async def run(client: Client, head: psutil.Popen) -> None:
    prompts = [f"Question {number}: why do fish swim in shoals? " * 8 for number in range(NUM_CLIENTS)]
    expected = [(await client.agenerate(prompt, PARAMS)).choices for prompt in prompts]
    outcomes, load_ends, began = Counter[bool](), asyncio.Event(), time.monotonic()

    async def ask(index: int) -> None:
        while not load_ends.is_set():
            outcomes[(await client.agenerate(prompts[index], PARAMS)).choices == expected[index]] += 1

    async def print_changes_until(states: list[str], num_nodes: int) -> None:
        last = None
        while last != (states, num_nodes):
            workers = (await client.astatus())["workers"]
            assert not any(worker["last_failure"] for worker in workers)
            if (now := ([worker["state"] for worker in workers], num_added_nodes(head))) != last:
                print(f"{time.monotonic() - began:4.0f} s: {now[1]} node(s); workers {', '.join(now[0])}", flush=True)
            last = now
            await asyncio.sleep(0.5)

    async with asyncio.TaskGroup() as clients:
        for index in range(NUM_CLIENTS):
            clients.create_task(ask(index))
        await print_changes_until(["ready", "ready", "starting"], MAX_NODES)
        load_ends.set()
    print("The load has ended")
    await print_changes_until(["ready"], 1)
    print(f"{outcomes[True]} of {outcomes.total()} answers equal those of one idle worker")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:
        model = write_model(Path(folder) / "model")
        with (
            autoscaling_cluster(Path(folder)) as (address, head),
            serving(model, f"{FLAGS} --ray-address {address} --placement-timeout 300") as server,
            Client(server.address) as client,
        ):
            asyncio.run(run(client, head))


if __name__ == "__main__":
    main()
