"""Measures a pull of KV blocks between two workers, from cache to cache, beside the plain speed of the same link.

The model has random weights and almost no width, but Llama 3.1 8B's KV cache: 128 KiB for each token. The plain speed
is that of one TCP stream between two processes, from one reused buffer into another.

With --step-ms, each of the source's steps lasts that long and takes no CPU time, as while a GPU runs requests.

With --disaggregated it measures instead how long a stream pauses as it moves from a prefill worker to a decode worker.

    python benchmarks/kv_transfer.py [--through-ray | --step-ms MS | --disaggregated]
"""

import argparse
import asyncio
import random
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import ray
import torch
import transformers

from shoal import Engine
from shoal.cluster.commands import encode_commands
from shoal.cluster.runtime.placement import create_actor
from shoal.cluster.runtime.ray_session import ray_session
from shoal.cluster.sockets import Endpoint
from shoal.cluster.worker_actor.actor import WorkerActor
from shoal.config import EngineConfig
from shoal.request import Request, SamplingParams
from shoal.worker.loading.checkpoint import Checkpoint

ROUNDS = 15
PROMPTS, PROMPT_TOKENS = 64, 128
TOKEN_BYTES = 128 << 10
TOTAL_BYTES = PROMPTS * PROMPT_TOKENS * TOKEN_BYTES
PLAIN_BUFFER_BYTES = 32 << 20
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_PROMPT_TOKENS = 4000


class MeasuredWorker(WorkerActor):
    """A worker that can also be an end of the plain stream."""

    refuses_connections = has_long_steps = False

    async def lengthen_steps(self, seconds: float) -> None:
        def wait_for_device() -> None:
            time.sleep(seconds)
            iterate()

        iterate, self.has_long_steps = self._loop.iterate, True
        self._loop.iterate = wait_for_device  # type: ignore[method-assign]

    def _is_busy(self) -> bool:
        return self.has_long_steps

    async def refuse_connections(self) -> None:
        self.refuses_connections = True

    async def listen_for_peers(self) -> Endpoint:
        if self.refuses_connections:
            raise PermissionError("--through-ray")
        return await super().listen_for_peers()

    async def time_pull(self, peer: str, imports: Any) -> float:
        """Return the seconds until the last of these blocks has been written into the pool."""
        core, [storage] = self._loop.core, self._worker.runner.storages
        await self.reset_prefix_cache()
        began = time.perf_counter()
        await self._between_steps(lambda: core.import_blocks(peer, imports))
        while core.is_importing(peer):
            await asyncio.sleep(0.005)
        await self._between_steps(lambda: [write.written.result() for write in storage.pending_writes])
        seconds = time.perf_counter() - began
        assert core.stats()["cache"]["cached_num_blocks"] == len(imports)
        return seconds

    async def offer_plain_stream(self) -> tuple[str, int]:
        listener, buffer = socket.create_server((ray.util.get_node_ip_address(), 0)), b"\1" * PLAIN_BUFFER_BYTES

        def send() -> None:
            with listener, listener.accept()[0] as connected:
                for _ in range(TOTAL_BYTES // len(buffer)):
                    connected.sendall(buffer)

        asyncio.get_running_loop().run_in_executor(None, send)
        return ray.util.get_node_ip_address(), listener.getsockname()[1]

    async def time_plain_stream(self, address: tuple[str, int]) -> float:
        buffer = bytearray(b"\1") * PLAIN_BUFFER_BYTES
        began = time.perf_counter()
        with socket.create_connection(address) as connected:
            while connected.recv_into(buffer, 0, socket.MSG_WAITALL):
                pass
        return time.perf_counter() - began


def save_model(folder: str) -> None:
    kv_shape = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    config = transformers.AutoConfig.for_model(
        "llama", hidden_size=64, intermediate_size=64, vocab_size=256, **kv_shape
    )
    model_class: Any = transformers.AutoModelForCausalLM
    model_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def fill_cache(worker: Any) -> None:
    prompts = [random.Random(seed).choices(range(256), k=PROMPT_TOKENS) for seed in range(PROMPTS)]
    requests = [Request(str(i), prompt, SamplingParams(), 1, [], 0) for i, prompt in enumerate(prompts)]
    ray.get(worker.submit.remote(encode_commands(requests)))
    while ray.get(worker.status.remote())["requests_served"] < PROMPTS:
        time.sleep(0.1)


def measure_pull(through_ray: bool, step_ms: float) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        save_model(folder)
        # A worker hands over a quarter of its pool.
        config = EngineConfig.from_dict({"model": folder, "kv_max_tokens": 4 * PROMPTS * PROMPT_TOKENS})
        cleanup.enter_context(ray_session(None))
        arguments = (MeasuredWorker, config, Checkpoint.pin(folder, None), "cpu")
        source, puller = (create_actor(cleanup, *arguments, name=name, num_cpus=0) for name in ("source", "puller"))
        ray.get([worker.load.remote(2, 16 << 30) for worker in (source, puller)])
        if through_ray:
            ray.get(source.refuse_connections.remote())
        fill_cache(source)
        imports = ray.get(source.export_hot_blocks.remote())
        if step_ms:
            ray.get(source.lengthen_steps.remote(step_ms / 1000))
        ray.get(puller.time_pull.remote("source", imports))  # touches the pool's memory for the first time
        pulls, plain = [], []
        for _ in range(ROUNDS):
            pulls.append(ray.get(puller.time_pull.remote("source", imports)))
            plain.append(ray.get(puller.time_plain_stream.remote(source.offer_plain_stream.remote())))
    print(f"{TOTAL_BYTES >> 20} MiB in {len(imports)} blocks; median and range of {ROUNDS} rounds")
    for name, times in (("pull", pulls), ("plain TCP", plain)):
        speeds = [TOTAL_BYTES / 1e9 / seconds for seconds in times]
        print(f"{name:10} {statistics.median(speeds):5.2f} GB/s ({min(speeds):.2f} to {max(speeds):.2f})")
    print(f"the pull has {statistics.median(plain) / statistics.median(pulls):.0%} of the plain speed")


def measure_disaggregated() -> None:
    params, gaps = SamplingParams(max_tokens=3, ignore_eos=True), []
    with Engine(REAL_MODEL, workers=2, prefill_workers=1, stream_period_ms=0) as engine:
        for seed in range(6):
            prompt = random.Random(seed).choices(range(1000, 30_000), k=LONG_PROMPT_TOKENS)
            times = [time.perf_counter() for piece in engine.stream(prompt, params) for _ in piece.token_ids]
            gaps.append([1000 * (later - earlier) for earlier, later in pairwise(times)])
    second, third = map(statistics.median, zip(*gaps[1:], strict=True))  # the first round warms up
    print(
        f"after {LONG_PROMPT_TOKENS:,} prompt tokens: {second:.0f} ms to the second token, {third:.0f} ms to the third"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--through-ray", action="store_true", help="as when a firewall blocks the workers' ports")
    choice.add_argument("--step-ms", type=float, default=0, help="the length of each of the source's steps")
    choice.add_argument("--disaggregated", action="store_true")
    arguments = parser.parse_args()
    if arguments.disaggregated:
        measure_disaggregated()
    else:
        measure_pull(arguments.through_ray, arguments.step_ms)


if __name__ == "__main__":
    main()
