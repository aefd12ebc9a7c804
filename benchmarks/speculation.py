"""What `speculative_tokens` gains on a task that repeats its prompt, and loses on open text. The answers must agree.

The loss is smaller than a machine's drift from one answer to the next, so two workers take turns step by step.
"""

import inspect
import os
import statistics
import textwrap
import time
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from shoal.config import EngineConfig
from shoal.request import Request, SamplingParams
from shoal.worker.build import Worker, start_worker
from shoal.worker.loading.checkpoint import Checkpoint

MODEL, ROUNDS, DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 8
CORES = len(os.sched_getaffinity(0))
CODE = inspect.getsource(textwrap.dedent)
GREEDY, SAMPLED = SamplingParams(temperature=0), SamplingParams(temperature=0.8)
TASKS = {
    "edit a function": (f"Rewrite this code, with `margin` renamed to `common`:\n\n```python\n{CODE}```", GREEDY),
    "write a story": ("Write a long story about a lighthouse keeper.", SAMPLED),
    "write a story, greedy": ("Write a long story about a lighthouse keeper.", GREEDY),
    "explain": ("Explain in detail why the sky is blue.", SAMPLED),
}


def race(workers: list[Worker], request: Request) -> tuple[int, list[float]]:
    """The answer's length, and each worker's seconds for it. The one that is behind takes the next step."""
    answers, seconds = [list[int]() for _ in workers], [0.0 for _ in workers]
    for worker in workers:
        worker.core.add(request)
    while busy := [at for at, worker in enumerate(workers) if not worker.core.is_idle]:
        at, began = min(busy, key=lambda at: len(answers[at])), time.perf_counter()
        outputs = workers[at].core.step()
        seconds[at] += time.perf_counter() - began if answers[at] else 0  # the prompt is not timed
        answers[at] += [token for output in outputs for token in output.tokens]
    assert answers[0] == answers[1]
    return len(answers[0]), seconds


def main() -> None:
    config = EngineConfig.from_dict({"model": MODEL, "speculative_tokens": DRAFT, "kv_max_tokens": 4096})
    checkpoint, tokenizer = Checkpoint.pin(MODEL, None), AutoTokenizer.from_pretrained(MODEL)
    workers = [start_worker(config, checkpoint, "cpu", CORES, 4 << 30) for _ in range(2)]
    for name, (text, params) in TASKS.items():
        prompt: Any = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        request = Request(name, prompt["input_ids"], params, 200, list(workers[0].spec.eos_token_ids), 1)
        rates = []
        for _ in range(ROUNDS):
            workers.reverse()  # in case one's memory is faster
            plain, drafting = (worker.core.scheduler for worker in workers)
            plain.config = replace(plain.config, num_speculative_tokens=0)
            drafting.config = replace(drafting.config, num_speculative_tokens=DRAFT)
            drafting.num_accepted_tokens = drafting.num_draft_tokens = 0
            length, seconds = race(workers, request)
            rates.append([(length - 1) / each for each in seconds])
        slow, fast = map(statistics.harmonic_mean, zip(*rates, strict=True))
        ratios = [drafted / undrafted for undrafted, drafted in rates]
        print(
            f"{name}, {length} tokens: {slow:.1f} -> {fast:.1f} tokens/s ({fast / slow:.3f}x; rounds from "
            f"{min(ratios):.3f} to {max(ratios):.3f}), "
            f"{drafting.num_accepted_tokens} of {drafting.num_draft_tokens} right"
        )


if __name__ == "__main__":
    main()
