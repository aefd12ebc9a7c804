"""What speculative decoding gains, and what it loses where it cannot help. The answers must agree.

    ngram       `speculative_tokens` on a task that repeats its prompt, and on open text
    greedy      a draft model on open text
    sampled     the same, at a temperature of 0.8
    load        a draft model under many streams
    long-load   the same, for long enough that drafts are tried
    rejected    a draft model with random weights, whose drafts are never right

A loss is smaller than a machine's drift from one answer to the next, so two workers take turns step by step.
"""

import argparse
import inspect
import os
import statistics
import tempfile
import textwrap
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from shoal.config import EngineConfig
from shoal.request import Request, SamplingParams
from shoal.worker.build import Worker, start_worker
from shoal.worker.loading.checkpoint import Checkpoint

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ROUNDS, NGRAM_TOKENS = 8, 8
CORES = len(os.sched_getaffinity(0))
CODE = inspect.getsource(textwrap.dedent)
GREEDY, SAMPLED = SamplingParams(temperature=0), SamplingParams(temperature=0.8)
OPEN_TEXT = {
    "write a story": "Write a long story about a lighthouse keeper.",
    "explain": "Explain in detail why the sky is blue.",
    "advise": "I am moving to a new city for work. What should I do in my first month there?",
    "write code": "Write a Python class for a bank account, with deposits, withdrawals and a history.",
}
NGRAM_TASKS = {
    "edit a function": (f"Rewrite this code, with `margin` renamed to `common`:\n\n```python\n{CODE}```", GREEDY),
    "write a story": (OPEN_TEXT["write a story"], SAMPLED),
    "write a story, greedy": (OPEN_TEXT["write a story"], GREEDY),
    "explain": (OPEN_TEXT["explain"], SAMPLED),
}


def start(model: str, **settings: Any) -> Worker:
    config = EngineConfig.from_dict({"model": model, "kv_max_tokens": 4096, **settings})
    return start_worker(config, Checkpoint.pin(model, None), "cpu", CORES, 16 << 30)


@cache
def tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(SMALL)


def chat(text: str, params: SamplingParams, max_tokens: int = 200) -> Request:
    prompt = tokenizer().apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    return Request(text, prompt["input_ids"], params, max_tokens, [tokenizer().eos_token_id], 1)


def race(workers: Sequence[Worker], requests: Sequence[Request]) -> tuple[int, list[float]]:
    """The tokens of the answers after their first, and each worker's seconds for them.

    The worker that is behind takes the next step. Steps before its first token are not timed.
    """
    answers = [{request.id: list[int]() for request in requests} for _ in workers]
    counts, seconds = [0 for _ in workers], [0.0 for _ in workers]
    for worker in workers:
        for request in requests:
            worker.core.add(request)
    while busy := [at for at, worker in enumerate(workers) if not worker.core.is_idle]:
        at, began = min(busy, key=counts.__getitem__), time.perf_counter()
        outputs = workers[at].core.step()
        seconds[at] += time.perf_counter() - began if counts[at] else 0
        for output in outputs:
            answers[at][output.request_id] += output.tokens
            counts[at] += len(output.tokens)
    assert answers[0] == answers[1]
    return counts[0] - len(requests), seconds


def ngram() -> None:
    workers = [start(SMALL, speculative_tokens=NGRAM_TOKENS) for _ in range(2)]
    for name, (text, params) in NGRAM_TASKS.items():
        rates = []
        for _ in range(ROUNDS):
            workers.reverse()  # in case one's memory is faster
            plain, drafting = (worker.core.scheduler for worker in workers)
            plain.config = replace(plain.config, num_speculative_tokens=0)
            drafting.config = replace(drafting.config, num_speculative_tokens=NGRAM_TOKENS)
            drafting.num_accepted_tokens = drafting.num_draft_tokens = 0
            length, seconds = race(workers, [chat(text, params)])
            rates.append([length / each for each in seconds])
        slow, fast = map(statistics.harmonic_mean, zip(*rates, strict=True))
        ratios = [drafted / undrafted for undrafted, drafted in rates]
        print(
            f"{name}, {length + 1} tokens: {slow:.1f} -> {fast:.1f} tokens/s ({fast / slow:.3f}x; rounds from "
            f"{min(ratios):.3f} to {max(ratios):.3f}), "
            f"{drafting.num_accepted_tokens} of {drafting.num_draft_tokens} right"
        )


def draft_model(model: str, loads: dict[str, list[Request]]) -> None:
    """Run each load in turn on one pair of workers, of which the second drafts with that model."""
    workers = [start(LARGE), start(LARGE, speculative_model=model)]
    drafting, rows = workers[1].core.scheduler, []
    for name, requests in loads.items():
        drafting.num_accepted_tokens = drafting.num_draft_tokens = 0
        length, seconds = race(workers, requests)
        rows.append((length, *seconds, drafting.num_accepted_tokens, drafting.num_draft_tokens))
        print_row(name, *rows[-1])
    print_row("total", *map(sum, zip(*rows, strict=True)))


def print_row(name: str, length: float, plain: float, drafting: float, accepted: float, drafted: float) -> None:
    print(
        f"{name}, {length} tokens: {length / plain:.1f} -> {length / drafting:.1f} tokens/s "
        f"({plain / drafting:.3f}x), {accepted} of {drafted} right",
        flush=True,
    )


def open_text(params: SamplingParams, max_tokens: int = 200) -> dict[str, list[Request]]:
    return {name: [chat(text, params, max_tokens)] for name, text in OPEN_TEXT.items()}


def streams(count: int, max_tokens: int) -> list[Request]:
    texts = (f"Write a long story about {number + 2} lighthouse keepers." for number in range(count))
    return [replace(chat(text, GREEDY, max_tokens), stop_ids=[]) for text in texts]


def rejected() -> None:
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMALL)).save_pretrained(folder)
        draft_model(folder, open_text(GREEDY, 128))


def main() -> None:
    parts = {
        "ngram": ngram,
        "greedy": lambda: draft_model(SMALL, open_text(GREEDY)),
        "sampled": lambda: draft_model(SMALL, open_text(SAMPLED)),
        "load": lambda: draft_model(SMALL, {f"{count} streams": streams(count, 48) for count in (16, 8, 2)}),
        "long-load": lambda: draft_model(SMALL, {"4 streams": streams(4, 480)}),
        "rejected": rejected,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
