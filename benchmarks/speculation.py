"""What `speculative_tokens` gains on a task that repeats its prompt, and loses on open text. The answers must agree."""

import inspect
import textwrap
import time

from shoal import Engine, SamplingParams

MODEL, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 7
CODE = inspect.getsource(textwrap.dedent)
GREEDY, SAMPLED = SamplingParams(max_tokens=200, temperature=0), SamplingParams(max_tokens=200, temperature=0.8, seed=1)
TASKS = {
    "edit a function": (f"Rewrite this code, with `margin` renamed to `common`:\n\n```python\n{CODE}```", GREEDY),
    "write a story": ("Write a long story about a lighthouse keeper.", SAMPLED),
    "explain": ("Explain in detail why the sky is blue.", SAMPLED),
}


def main() -> None:
    with Engine(MODEL) as plain, Engine(MODEL, speculative_tokens=8) as drafting:
        for name, (text, params) in TASKS.items():
            chat, rates, answers = [{"role": "user", "content": text}], {plain: list[float](), drafting: []}, []
            for engine in rates:
                engine.generate(chat, SamplingParams(max_tokens=1))  # so that only the answer is timed
            [before] = drafting.status()["workers"]
            for _ in range(ROUNDS):
                for engine, own in rates.items():
                    began = time.perf_counter()
                    answers.append(engine.generate(chat, params).token_ids)
                    own.append(len(answers[-1]) / (time.perf_counter() - began))
            assert all(answer == answers[0] for answer in answers)
            [after] = drafting.status()["workers"]
            accepted, drafted = ((after[key] - before[key]) // ROUNDS for key in ("accepted_tokens", "drafted_tokens"))
            slow, fast = map(max, rates.values())  # the best, since the loss is smaller than the noise
            print(
                f"{name}, {len(answers[0])} tokens: {slow:.0f} -> {fast:.0f} tokens/s ({fast / slow:.2f}x), "
                f"{accepted} of {drafted} guesses right"
            )


if __name__ == "__main__":
    main()
