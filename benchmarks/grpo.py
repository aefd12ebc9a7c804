"""Measure the GRPO example, examples/grpo.py. Run it from the repository's root, as `python -m benchmarks.grpo`.

`train` prints the rewards and a hash of the final weights. `compare` sets Shoal's rollouts beside TRL's own generation.
"""

import argparse
import hashlib
import os
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import TrainerCallback

from examples import grpo
from shoal import Engine


class Run(NamedTuple):
    """The outcome of one training run."""

    rewards: list[float]  # the mean of each step
    weights: str  # a hash of the final weights
    failovers: int  # requests that continued on another worker
    epochs: list[int]  # how often each worker restarted


class KillWorker(TrainerCallback):
    """Kills a worker in the middle of one step's rollouts. The next step waits until its replacement is ready."""

    def __init__(self, engine: Engine, step: int) -> None:
        self._engine = engine
        self._step = step

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self._step:
            threading.Thread(target=self._kill, args=(self._workers(),), daemon=True).start()
        while state.global_step == self._step + 1 and any(worker["state"] != "ready" for worker in self._workers()):
            time.sleep(0.1)

    def _workers(self) -> list[dict[str, Any]]:
        return list(self._engine.status()["workers"])

    def _kill(self, before: list[dict[str, Any]]) -> None:
        while True:
            for old, new in zip(before, self._workers(), strict=True):
                if new["running"] and (steps := new["steps"] - old["steps"]) >= 8:
                    os.kill(new["pid"], signal.SIGKILL)
                    print(f"Killed worker {new['rank']}, {steps} engine steps into {new['running']} rollouts")
                    return
            time.sleep(0.02)


def train(model: str, steps: int, workers: int, kill_at: int | None = None) -> Run:
    with grpo.start_engine(model, workers) as engine, tempfile.TemporaryDirectory() as folder:
        trainer: Any = grpo.make_trainer(engine, model, folder, steps)
        if kill_at is not None:
            trainer.add_callback(KillWorker(engine, kill_at))
        trainer.train()
        status = engine.status()
    weights = hashlib.sha256()
    for tensor in trainer.model.state_dict().values():
        weights.update(tensor.cpu().numpy())
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    return Run(rewards, weights.hexdigest(), status["failovers"], [worker["epoch"] for worker in status["workers"]])


def logprob_gaps(trainer: Any, rollout: dict[str, Any]) -> torch.Tensor:
    """For each token of a rollout, how far the engine's logprob is from the one that TRL computes for its loss."""
    gaps = []
    for prompt, completion, logprobs in zip(
        *map(rollout.get, ("prompt_ids", "completion_ids", "logprobs")), strict=True
    ):
        tokens = torch.tensor([prompt + completion], device=trainer.model.device)
        with torch.no_grad():
            own = trainer._get_per_token_logps_and_entropies(
                trainer.model, tokens, torch.ones_like(tokens), len(completion)
            )
        gaps.append((own[0][0].float().cpu() - torch.tensor(logprobs)).abs())
    return torch.cat(gaps)


def compare(model: str, dtype: str, max_tokens: int, rounds: int) -> None:
    """Take turns at the rollouts of one step, through the trainer's own method, with the same weights and dtype."""
    with grpo.start_engine(model, dtype=dtype) as engine, tempfile.TemporaryDirectory() as folder:
        trainer: Any = grpo.make_trainer(engine, model, folder, rounds, max_tokens)
        trainer.model.to(getattr(torch, dtype))
        rollout, chats, group = trainer.rollout_func, trainer.train_dataset["prompt"], trainer.num_generations
        rates: dict[str, list[float]] = {"TRL": [], "Shoal, with the update": [], "Shoal, without it": []}
        update, update_seconds = engine.update_weights, []

        def timed_update(*arguments: Any, **keywords: Any) -> str:
            began, version = time.perf_counter(), update(*arguments, **keywords)
            update_seconds.append(time.perf_counter() - began)
            return version

        engine.update_weights = timed_update  # type: ignore[method-assign]
        for step in range(rounds + 1):
            prompts = [chats[(2 * step + index // group) * 5 % len(chats)] for index in range(2 * group)]
            trainer.state.global_step = step
            with torch.no_grad():  # as after a training step, the weights are new, so nothing is cached
                next(trainer.model.parameters())[0, 0] += 0.01
            for trainer.rollout_func in (None, rollout):
                began = time.perf_counter()
                tokens = sum(map(len, trainer._generate(prompts)[1]))
                seconds = time.perf_counter() - began
                if trainer.rollout_func:
                    rates["Shoal, with the update"].append(tokens / seconds)
                    rates["Shoal, without it"].append(tokens / (seconds - update_seconds[-1]))
                else:
                    rates["TRL"].append(tokens / seconds)
        gaps = logprob_gaps(trainer, rollout(prompts, trainer))
    for name, (_, *each) in rates.items():  # the first round warms up
        ratio = statistics.median(each) / statistics.median(rates["TRL"][1:])
        print(f"{name}: {statistics.median(each):.0f} tokens/s ({min(each):.0f} to {max(each):.0f}), {ratio:.2f}x")
    print(f"update: {statistics.median(update_seconds[1:]):.2f} s")
    print(f"logprob gap over {len(gaps)} tokens: mean {gaps.mean():.1e}, largest {gaps.max():.1e}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=grpo.MODEL)
    commands = parser.add_subparsers(dest="command", required=True)
    training, comparing = commands.add_parser("train"), commands.add_parser("compare")
    training.add_argument("--steps", type=int, default=grpo.STEPS)
    training.add_argument("--workers", type=int, default=1)
    training.add_argument("--kill-at", type=int, help="kill a worker during the rollouts of this step, from 0")
    comparing.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    comparing.add_argument("--max-tokens", type=int, default=32)
    comparing.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args(argv)
    if arguments.command == "train":
        print(train(arguments.model, arguments.steps, arguments.workers, arguments.kill_at))
    else:
        compare(arguments.model, arguments.dtype, arguments.max_tokens, arguments.rounds)


if __name__ == "__main__":
    main()
