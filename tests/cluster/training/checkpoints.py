"""Two checkpoints of one model, and the answers that a fresh worker gives with each."""

from dataclasses import dataclass
from pathlib import Path

from shoal import SamplingParams
from tests.cluster.supervision.injected.sitecustomize import HELD_AT
from tests.models import save_model
from tests.worker.comparison import read_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import random_tokens, request

PROMPT = random_tokens(100)
GREEDY = SamplingParams(temperature=0, max_tokens=HELD_AT + 10, ignore_eos=True, logprobs=3)


@dataclass
class Weights:
    folder: Path
    sharding: tuple = (1, 1)

    @property
    def tensors(self):
        return read_tensors(self.folder)

    def answer(self, prompt=PROMPT, max_tokens=GREEDY.max_tokens):
        """The logprobs of a worker that starts with these weights. They hold the tokens too."""
        return Sharded(self.folder, *self.sharding).run([request(prompt, max_tokens)])[0].logprobs


def save_two(folder, family="llama", sharding=(1, 1)):
    for seed in (0, 1):
        save_model(folder / str(seed), family, seed=seed)
    return Weights(folder / "0", sharding), Weights(folder / "1", sharding)
