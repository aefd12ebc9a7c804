"""What the cache's inexact settings save, and what they cost: encoded blocks, and runs reused at new positions.

The text is the language reference that ships with Python, so that there is nothing to download.
"""

import math
import statistics
import time
from dataclasses import replace
from pydoc_data.topics import topics

from shoal import Engine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, PASSAGE_TOKENS = 12, 1024
CHATS, CHAT_TOKENS, ANSWER_TOKENS = 8, 2000, 32
TEXTS = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 6000]

Chat = list[dict[str, str]]


def encodings() -> None:
    baseline = 0.0
    for encoding in ("auto", "fp8", "nvfp4"):
        with Engine(MODEL, kv_cache_dtype=encoding) as engine:
            passages = [engine.tokenize(text)[:PASSAGE_TOKENS] for text in TEXTS[:PASSAGES]]
            answers = engine.generate_many(passages, SamplingParams(max_tokens=0, prompt_logprobs=0))
            perplexity = math.exp(-statistics.mean(x.logprob for answer in answers for x in answer.prompt_logprobs))
            cache = engine.status()["workers"][0]["cache"]
        size = cache["allocated_bytes"] // (cache["max_num_blocks"] * cache["tokens_per_block"])
        baseline = baseline or perplexity
        print(f"{encoding}: {size:,} bytes a token, perplexity {perplexity:.3f} ({perplexity / baseline - 1:+.2%})")


def conversation(engine: Engine, text: str) -> tuple[Chat, Chat]:
    """A chat, and its next request, from which the oldest turn has been dropped."""
    words, chat = iter(text.split()), [{"role": "system", "content": "You explain Python's reference manual."}]

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(next(words) for _ in range(50))}

    chat.append(message("user"))
    while len(engine.tokenize(chat)) < CHAT_TOKENS:
        chat += [message("assistant"), message("user")]
    question = [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "Sum up the last message."}]
    return chat, [chat[0], *chat[3:], *question]


def runs() -> None:
    greedy = SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True, logprobs=0)
    texts = [text for text in TEXTS if len(text.split()) > 1700][:CHATS]
    with Engine(MODEL) as exact, Engine(MODEL, cache_reuse=64) as moving:
        waits: dict[Engine, list[float]] = {exact: [], moving: []}
        shares, first_equal, likeliest, changes = [], [], [], []
        for number, text in enumerate(texts):
            before, after = map(exact.tokenize, conversation(exact, text))
            one_token = SamplingParams(max_tokens=1, cache_salt=str(number))
            for engine, seconds in waits.items():
                engine.generate(before, one_token)
                began = time.perf_counter()
                usage = engine.generate(after, one_token).usage
                seconds.append(time.perf_counter() - began)
            shares.append(usage.moved_tokens / usage.prompt_tokens)
            answer = moving.generate(after, replace(greedy, cache_salt=one_token.cache_salt))
            scoring = SamplingParams(max_tokens=0, prompt_logprobs=1)
            judged = exact.generate(after + answer.token_ids, scoring).prompt_logprobs[-ANSWER_TOKENS:]
            agreed = [x.token_id == x.top[0][0] for x in judged]
            first_equal.append(all(agreed))
            likeliest += agreed
            changes += [abs(x.logprob - y.logprob) for x, y in zip(answer.logprobs, judged, strict=True)]
    slow, fast = map(statistics.median, waits.values())
    print(f"{len(texts)} chats, {statistics.mean(shares):.0%} of the tokens moved")
    print(f"first token: {slow:.3f} s exact, {fast:.3f} s with cache_reuse ({slow / fast:.1f}x)")
    print(
        f"drift over {ANSWER_TOKENS} greedy tokens: {statistics.mean(likeliest):.1%} are the exact run's choice too, "
        f"logprobs differ by {statistics.mean(changes):.3f} on average, and {sum(first_equal)} answers are the same"
    )


if __name__ == "__main__":
    encodings()
    runs()
