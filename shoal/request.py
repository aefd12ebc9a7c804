"""The types of a request: the caller's `SamplingParams`, the `Request` that a worker runs, and its `Output`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import chain, compress, pairwise
from typing import Any, NamedTuple

from shoal._fields import (
    BOOLEAN,
    TEXT,
    DefaultFloat,
    DefaultInt,
    Rule,
    Settings,
    integer,
    list_of,
    nested,
    number,
    setting,
)
from shoal.errors import RequestError

NUM_FREQUENCY_CLASSES = 4  # see `EvictionHint`
DEFAULT_RETENTION = 35  # the retention priority of a block for which no request has set one
MAX_LOGPROBS = 20
MAX_SCHEMA_CHARACTERS = 256 << 10
MAX_NESTING = 64

_TOKEN_ID = integer(0)
_RETENTION_PRIORITY = integer(0, 100)
_PRIORITY = integer(-(2**31))
_TRUNCATION = integer(-1).where("-1 or at least 1", bool).or_none
_DURATION = integer(1, 2**40).or_none
_SHORT_TEXT = TEXT.where("text of 1 to 1024 characters in valid Unicode", lambda text: len(text) <= 1024)


def _parse_logit_bias(bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping) or len(bias) > 1024:
        raise ValueError
    return {_TOKEN_ID.parse(token): number(-100, 100).parse(value) for token, value in bias.items()}


def nesting(value: object) -> int:
    """The nesting depth of a JSON-like value: 0 for a scalar, 1 for a flat list or mapping."""
    depth, level = 0, list[Any]([value])
    # Types are tested once for each level, since a level may have millions of items.
    while kinds := {kind for kind in set(map(type, level)) if issubclass(kind, Mapping | list | tuple)}:
        depth += 1
        mappings = {kind for kind in kinds if issubclass(kind, Mapping)}
        containers = compress(level, map(kinds.__contains__, map(type, level)))
        level = list(chain.from_iterable(each.values() if type(each) in mappings else each for each in containers))
    return depth


def _parse_schema(schema: Any) -> str:
    text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, allow_nan=False)
    parsed = json.loads(_GRAMMAR_TEXT.parse(text))
    if not isinstance(parsed, dict) or nesting(parsed) > MAX_NESTING:
        raise ValueError
    return text


_GRAMMAR_TEXT = TEXT.where(
    f"text of 1 to {MAX_SCHEMA_CHARACTERS} characters in valid Unicode", lambda text: len(text) <= MAX_SCHEMA_CHARACTERS
)
_SCHEMA = Rule(
    f"a JSON schema of at most {MAX_SCHEMA_CHARACTERS} characters, nested at most {MAX_NESTING} deep", _parse_schema
)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputs(Settings):
    """A constraint on the form of a request's output, enforced while sampling. Set exactly one form.

    SamplingParams(structured_outputs=StructuredOutputs(choice=["yes", "no"]))
    """

    _error = RequestError
    json: str | dict[str, Any] | None = setting(
        None, _SCHEMA.or_none, "A JSON schema, as a dict or as text. It is stored as text."
    )
    json_object: bool = setting(False, BOOLEAN, "Allow any JSON object.")
    regex: str | None = setting(None, _GRAMMAR_TEXT.or_none, "A regular expression that the whole output must match.")
    choice: tuple[str, ...] = setting((), list_of(_SHORT_TEXT, 4096), "The output must be one of these strings.")
    grammar: str | None = setting(None, _GRAMMAR_TEXT.or_none, "A grammar in Lark or GBNF syntax.")
    strict: bool = setting(
        False, BOOLEAN, "Refuse a schema with a keyword that cannot be enforced. By default it is left unenforced."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [field.name for field in fields(self) if field.name != "strict"]
        if sum(bool(getattr(self, name)) for name in names) != 1:
            raise RequestError(f"structured_outputs needs exactly one of {', '.join(names)}")


@dataclass(frozen=True, kw_only=True)
class TokenRange(Settings):
    """The retention priority of the prompt's KV blocks that start from `token_start` up to, but not at, `token_end`."""

    _error = RequestError
    token_start: int = setting(0, integer(0), "The range's first prompt position.")
    token_end: int | None = setting(None, integer(1).or_none, "The position after its last. Default: the prompt's end.")
    priority: int = setting(
        DEFAULT_RETENTION, _RETENTION_PRIORITY, "From 0 to 100. Blocks of higher priority stay cached longer."
    )
    duration_ms: int | None = setting(
        None, _DURATION, "Milliseconds from a block's release until its priority returns to 35. Default: no expiry."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token_end is not None and self.token_end <= self.token_start:
            raise RequestError(f"token_end ({self.token_end}) must be above token_start ({self.token_start})")


@dataclass(frozen=True, kw_only=True)
class KvCacheRetention(Settings):
    """How long a request's KV blocks should stay in the prefix cache, as priorities from 0 to 100.

    Blocks of lower priority are evicted first, and the default is 35. To favour a system prompt of 1,000 tokens:

        KvCacheRetention(token_range_retention_configs=[TokenRange(token_end=1000, priority=80)])
    """

    _error = RequestError
    token_range_retention_configs: tuple[TokenRange, ...] = setting(
        (), list_of(nested(TokenRange), 64), "Priorities for ranges of the prompt, which must not overlap."
    )
    decode_retention_priority: int | None = setting(
        None, _RETENTION_PRIORITY.or_none, "The priority of the output's blocks."
    )
    decode_duration_ms: int | None = setting(
        None,
        _DURATION,
        "Milliseconds from an output block's release until its priority returns to 35. Default: no expiry.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for first, second in pairwise(sorted(self.token_range_retention_configs, key=lambda r: r.token_start)):
            if first.token_end is None or first.token_end > second.token_start:
                starts = f"{first.token_start} and {second.token_start}"
                raise RequestError(f"the retention ranges that start at {starts} overlap")
        if self.decode_duration_ms is not None and self.decode_retention_priority is None:
            raise RequestError("decode_duration_ms needs a decode_retention_priority to expire")

    def at(self, position: int, prompt_length: int) -> tuple[int, int | None] | None:
        """The (priority, duration_ms) of the block that starts at `position`, or None if none is set for it."""
        if position >= prompt_length:
            priority = self.decode_retention_priority
            return None if priority is None else (priority, self.decode_duration_ms)
        for span in self.token_range_retention_configs:
            if span.token_start <= position < (span.token_end or prompt_length):
                return span.priority, span.duration_ms
        return None


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Settings):
    """The parameters of a request: sampling, stop conditions, logprobs, structured output, priority and caching.

        params = SamplingParams(max_tokens=64, temperature=0.7, seed=1)
        completion = engine.generate("Once upon a time", params)

    A field that vLLM also has is named as it is there. The object is immutable, and a bad value raises `RequestError`.
    """

    _error = RequestError
    n: int = setting(1, integer(1, 128), "The number of choices to generate for the prompt.")
    max_tokens: int | None = setting(
        None, integer(0).or_none, "The most output tokens. Default: as many as max_model_len allows."
    )
    min_tokens: int = setting(0, integer(0), "Do not stop before this many output tokens.")
    temperature: float = setting(DefaultFloat(1.0), number(0, 100), "The sampling temperature. 0 is greedy.")
    top_k: int = setting(
        DefaultInt(0), integer(-1, 2**63 - 1), "Sample from the k most likely tokens. 0 and -1 keep all."
    )
    top_p: float = setting(
        DefaultFloat(1.0),
        number(0, 1),
        "Sample from the most likely tokens, up to this cumulative probability. 0 keeps only the likeliest.",
    )
    min_p: float = setting(
        DefaultFloat(0.0), number(0, 1), "Drop tokens whose probability is below this fraction of the highest."
    )
    seed: int | None = setting(
        None, integer(-(2**63), 2**63 - 1).or_none, "The random seed, which makes sampling repeatable."
    )
    presence_penalty: float = setting(
        0.0, number(-2, 2), "Subtracted once from the logit of each token that is in the output."
    )
    frequency_penalty: float = setting(
        0.0, number(-2, 2), "Subtracted from a token's logit for each time that it is in the output."
    )
    repetition_penalty: float = setting(
        DefaultFloat(1.0), number(0.01, 100), "Above 1, makes the tokens of the prompt and the output less likely."
    )
    logit_bias: dict[int, float] | None = setting(
        None,
        Rule("a map of at most 1024 token ids to numbers from -100 to 100", _parse_logit_bias).or_none,
        "Numbers from -100 to 100 to add to the logits, by token id.",
    )
    stop: tuple[str, ...] = setting((), list_of(_SHORT_TEXT, 64), "Stop when the output contains this string.")
    stop_token_ids: tuple[int, ...] = setting((), list_of(_TOKEN_ID, 1024), "Stop at any of these tokens.")
    ignore_eos: bool = setting(False, BOOLEAN, "Keep generating after the model's EOS tokens.")
    include_stop_str_in_output: bool = setting(False, BOOLEAN, "Keep the stop string in the output text.")
    skip_special_tokens: bool = setting(True, BOOLEAN, "Leave special tokens out of the output text.")
    detokenize: bool = setting(True, BOOLEAN, "Turn the output's tokens into text. If false, it has only token ids.")
    add_special_tokens: bool | None = setting(
        None,
        BOOLEAN.or_none,
        "Let the tokenizer add tokens such as BOS. Default: for a text prompt, but not for a chat.",
    )
    truncate_prompt_tokens: int | None = setting(
        None,
        _TRUNCATION,
        "Keep only this many of the prompt's last tokens. -1 keeps as many as fit.",
    )
    structured_outputs: StructuredOutputs | None = setting(
        None,
        nested(StructuredOutputs).or_none,
        'Constrain the output to a schema, regex, choice or grammar. As JSON: {"regex": "[0-9]+"}.',
    )
    logprobs: int | None = setting(
        None,
        integer(0, MAX_LOGPROBS).or_none,
        "Return each output token's logprob, and those of this many most likely tokens.",
    )
    prompt_logprobs: int | None = setting(
        None,
        integer(0, MAX_LOGPROBS).or_none,
        "Return each prompt token's logprob, and those of this many most likely tokens.",
    )
    priority: int = setting(
        0, _PRIORITY, "The scheduling priority. A lower value runs first, and may preempt a higher one."
    )
    cache_salt: str | None = setting(
        None,
        _SHORT_TEXT.or_none,
        "Isolate the prefix cache: share KV blocks only with requests that have the same salt.",
    )
    kv_cache_retention: KvCacheRetention | None = setting(
        None,
        nested(KvCacheRetention).or_none,
        "The eviction priorities of the request's KV blocks: a KvCacheRetention, or its JSON.",
    )
    model: str | None = setting(
        None, _SHORT_TEXT.or_none, "The name of a loaded LoRA adapter. Default: the base model."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) must be at most max_tokens ({self.max_tokens})")
        if self.stop and not self.detokenize:
            raise RequestError("stop needs detokenize, since it looks in the text: use stop_token_ids")


@dataclass(frozen=True, kw_only=True)
class PoolingParams(Settings):
    """The parameters of an embedding request.

        embeddings = engine.embed(["A shoal of fish"], PoolingParams(dimensions=256))

    The object is immutable, and a bad value raises `RequestError`.
    """

    _error = RequestError
    dimensions: int | None = setting(
        None, integer(1).or_none, "Keep only this many leading values, before normalising (Matryoshka embeddings)."
    )
    normalize: bool | None = setting(
        None, BOOLEAN.or_none, "Scale each embedding to a length of 1. Default: as the checkpoint does."
    )
    prompt_name: str | None = setting(
        None, _SHORT_TEXT.or_none, "Put this one of the checkpoint's prompts, such as query, before each text."
    )
    add_special_tokens: bool = setting(True, BOOLEAN, "Let the tokenizer add tokens such as CLS and SEP.")
    truncate_prompt_tokens: int | None = setting(
        None, _TRUNCATION, "Keep only this many of an input's first tokens. -1 keeps as many as fit."
    )
    priority: int = setting(0, _PRIORITY, "The scheduling priority. A lower value runs first.")
    cache_salt: str | None = setting(
        None, _SHORT_TEXT.or_none, "Share KV blocks only with requests that have this salt."
    )
    model: str | None = setting(
        None, _SHORT_TEXT.or_none, "The name of a loaded LoRA adapter. Default: the base model."
    )


@dataclass(frozen=True, kw_only=True)
class LoadLoraRequest(Settings):
    """A request to load a LoRA adapter, under the names that vLLM's route has."""

    _error = RequestError
    lora_name: str = setting("", _SHORT_TEXT)
    lora_path: str = setting("", TEXT.where("a folder or a hub id", lambda text: len(text) <= 4096))
    load_inplace: bool = setting(False, BOOLEAN)


class LoraRef(NamedTuple):
    """One version of a LoRA adapter."""

    name: str
    key: bytes  # a hash of its content


class EvictionHint(NamedTuple):
    """Router to worker: which of a request's blocks to keep for longer, and for how much longer.

    A block's frequency class grows with the number of prompts that have had it, on any worker. It is 0 for a new block.
    """

    class_ends: tuple[int, ...]  # for each class from 1, the number of leading tokens that are in it or a higher one
    lifetimes: tuple[float, ...]  # for each class from 0, the relative age at which to evict its blocks

    def frequency_class(self, position: int) -> int:
        return sum(position < end for end in self.class_ends)


@dataclass(slots=True)
class Request:
    """One sequence to generate: a single choice of a caller's request, tokenized and validated against the model.

    This is all the state that a worker needs, so a request resumes anywhere by being submitted again with `generated`.
    """

    id: str
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_ids: list[int]  # the caller's stop_token_ids and the model's EOS tokens
    seed: int  # 64 bits; differs between a request's choices
    generated: list[int] = field(default_factory=list)  # output tokens of an earlier attempt, which this one continues
    grammar: str | None = None  # the structured-output constraint, in llguidance's format
    quarantined_until: int = 0  # suspected of causing a crash, it runs isolated until it has this many output tokens
    kv_source: str | None = None  # the peer worker to pull the prompt's KV blocks from
    is_prefetch: bool = False  # only pull its blocks, as `kv_source` computes them. It comes again, with the same id
    eviction_hint: EvictionHint | None = None  # None while the order of eviction is LRU
    pooled: tuple[int, int] | None = None  # for an embedding: the start and end of the positions to average
    lora: LoraRef | None = None  # what `params.model` named when the request was first submitted
    parent_id: str | None = None  # the same for all the choices, prompts or inputs of one caller's request
    scores_prompt: bool = True  # False if another choice computes the prompt logprobs for this one
    trace_headers: dict[str, str] | None = None  # the W3C context of its span, if it is traced


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token's log probability, and those of the most likely tokens at its position.

    They are the model's raw values, unless the engine's `logprobs_mode` is "processed_logprobs". `top` has (token id,
    logprob) pairs, most likely first, and leaves out tokens that could not have been drawn.
    """

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Output:
    """What one engine step added to one request: new tokens, their logprobs, and why it finished if it did."""

    request_id: str
    offset: int  # the number of output tokens before these; -1 with an error
    tokens: list[int]
    cached_tokens: int  # prompt tokens that were prefix cache hits
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # with the first output, from position 1
    finish_reason: str | None = None  # "stop" or "length"; or, with an `error`, "refused" or "failed"
    error: str | None = None
    queue_seconds: float = 0.0  # with the first output: how long the request waited to be scheduled
    moved_tokens: int = 0  # with the first output: prompt tokens that cache_reuse took from other positions
    embedding: bytes = b""  # the mean of the request's `pooled` hidden states, as little-endian float32
    weight_version: str = ""  # of the weights that made it; the request tracker fills it in
