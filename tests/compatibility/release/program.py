"""A user's program, written against Shoal 0.1.0 with that release's import paths and argument names.

program.py MODEL    prints the answers as JSON
"""

import asyncio
import json
import sys
from dataclasses import asdict

from shoal import Chat, Engine, KvCacheConfig, RequestError, SamplingParams, ShoalError
from shoal.api.results import Choice, Completion, Usage
from shoal.request import KvCacheRetention, Logprob, StructuredOutputs, TokenRange

PROMPT = "Fish that swim in a shoal are safer from predators, and find their food sooner, because"


def describe(answer):
    assert isinstance(answer, Completion) and isinstance(answer.usage, Usage)
    assert all(isinstance(each, Logprob) for each in answer.logprobs)
    return {
        "usage": asdict(answer.usage),
        "choices": [
            {
                "text": choice.text,
                "token_ids": choice.token_ids,
                "finish_reason": choice.finish_reason,
                "logprobs": [each.logprob for each in (*choice.prompt_logprobs, *choice.logprobs)],
            }
            for choice in answer.choices
        ],
    }


def ask(engine):
    """Returns the answers of an Engine or a Client whose cache is empty."""
    retention = KvCacheRetention(token_range_retention_configs=[TokenRange(token_start=0, token_end=16, priority=80)])
    greedy = SamplingParams(max_tokens=6, temperature=0, logprobs=1, kv_cache_retention=retention)
    sampled = SamplingParams(n=2, max_tokens=6, temperature=0.8, top_k=20, top_p=0.9, seed=7, logprobs=0)
    scored = SamplingParams(max_tokens=0, prompt_logprobs=0)
    yes_or_no = SamplingParams(max_tokens=6, temperature=0, structured_outputs=StructuredOutputs(choice=["yes", "no"]))
    chat = Chat(messages=[{"role": "user", "content": "Do fish sleep?"}])
    answers = {
        "greedy": describe(engine.generate(prompt=PROMPT, params=greedy)),
        "from_the_cache": describe(engine.generate(PROMPT, greedy)),
        "sampled": describe(asyncio.run(engine.agenerate("Once", sampled))),
        "scored": describe(engine.generate("A shoal", scored)),
        "structured": describe(engine.generate_many(prompts=[chat], params=yes_or_no)[0]),
        "round_trip": engine.detokenize(tokens=engine.tokenize("Hello")),
    }

    streamed = Choice(index=0)
    for piece in engine.stream(PROMPT, greedy):
        streamed.extend(piece)
    answers["streamed"] = streamed.token_ids

    try:
        engine.generate(PROMPT * 200, greedy)
    except RequestError as error:
        answers["too_long_is_a_shoal_error"] = isinstance(error, ShoalError)

    status = engine.status()
    cache = status["workers"][0]["cache"]
    answers["status"] = {
        "model": status["model"],
        "max_model_len": status["max_model_len"],
        "routing": status["routing"],
        **{key: cache[key] for key in ("tokens_per_block", "max_num_blocks", "host_max_num_blocks")},
    }
    return answers


def main(model):
    cache = KvCacheConfig(tokens_per_block=16, max_tokens=4096, host_cache_size="8MiB")
    settings = {"served_model_name": "fish", "device": "cpu", "max_model_len": 2048, "routing": "least-loaded"}
    with Engine(model, kv_cache_config=cache, **settings) as engine:
        return ask(engine)


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
