"""What the KV cache's approximate settings save and cost: quantisation, and `cache_reuse` at shifted positions.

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
CHATS, CHAT_TOKENS, OUTPUT_TOKENS = 8, 2000, 32
TEXTS = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 6000]

Chat = list[dict[str, str]]


def perplexity(engine: Engine, num_passages: int, passage_tokens: int) -> float:
    """The engine's perplexity on the starts of the first texts."""
    passages = [engine.tokenize(text)[:passage_tokens] for text in TEXTS[:num_passages]]
    answers = engine.generate_many(passages, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return math.exp(-statistics.mean(x.logprob for answer in answers for x in answer.prompt_logprobs))


def quantisation() -> None:
    """Print the bytes per token and the perplexity for each KV cache dtype."""
    baseline = 0.0
    for kv_dtype in ("auto", "fp8", "nvfp4"):
        with Engine(MODEL, kv_cache_dtype=kv_dtype) as engine:
            found = perplexity(engine, PASSAGES, PASSAGE_TOKENS)
            cache = engine.status()["workers"][0]["cache"]
        size = cache["allocated_bytes"] // (cache["max_num_blocks"] * cache["tokens_per_block"])
        baseline = baseline or found
        print(f"{kv_dtype}: {size:,} bytes a token, perplexity {found:.3f} ({found / baseline - 1:+.2%})")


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


def shifted_reuse() -> None:
    """Print how much `cache_reuse` cuts the time to first token of a truncated chat, and how far the output drifts."""
    greedy = SamplingParams(max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True, logprobs=0)
    texts = [text for text in TEXTS if len(text.split()) > 1700][:CHATS]
    with Engine(MODEL) as exact, Engine(MODEL, cache_reuse=64) as reusing:
        ttfts: dict[Engine, list[float]] = {exact: [], reusing: []}
        reused_fractions, equal, top1, errors = [], [], [], []
        for number, text in enumerate(texts):
            before, after = map(exact.tokenize, conversation(exact, text))
            one_token = SamplingParams(max_tokens=1, cache_salt=str(number))
            for engine, seconds in ttfts.items():
                engine.generate(before, one_token)
                began = time.perf_counter()
                usage = engine.generate(after, one_token).usage
                seconds.append(time.perf_counter() - began)
            reused_fractions.append(usage.moved_tokens / usage.prompt_tokens)
            answer = reusing.generate(after, replace(greedy, cache_salt=one_token.cache_salt))
            scoring = SamplingParams(max_tokens=0, prompt_logprobs=1)
            scored = exact.generate(after + answer.token_ids, scoring).prompt_logprobs[-OUTPUT_TOKENS:]
            agreed = [x.token_id == x.top[0][0] for x in scored]
            equal.append(all(agreed))
            top1 += agreed
            errors += [abs(x.logprob - y.logprob) for x, y in zip(answer.logprobs, scored, strict=True)]
    slow, fast = map(statistics.median, ttfts.values())
    print(f"{len(texts)} chats, {statistics.mean(reused_fractions):.0%} of the tokens moved")
    print(f"first token: {slow:.3f} s exact, {fast:.3f} s with cache_reuse ({slow / fast:.1f}x)")
    print(
        f"drift over {OUTPUT_TOKENS} greedy tokens: {statistics.mean(top1):.1%} are the exact run's choice too, "
        f"logprobs differ by {statistics.mean(errors):.3f} on average, and {sum(equal)} answers are the same"
    )


if __name__ == "__main__":
    quantisation()
    shifted_reuse()
