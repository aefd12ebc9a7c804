"""What a caller asks for, what a worker is given, and what it sends back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any

from shoal._fields import BOOLEAN, NUMBER, TEXT, Checked, Rule, integer, listed, nested, number, setting
from shoal.errors import RequestError

DEFAULT_RETENTION = 35
MAX_LOGPROBS = 20
MAX_SCHEMA_CHARACTERS = 256 << 10
MAX_NESTING = 64

_TOKEN = integer(0)
_RETENTION = integer(0, 100)
_DURATION = integer(1, 2**40).or_none
_SHORT_TEXT = TEXT.where("text of 1 to 1024 characters in valid Unicode", lambda text: len(text) <= 1024)


def _parse_bias(bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping) or len(bias) > 1024:
        raise ValueError
    return {_TOKEN.parse(token): number(-100, 100).parse(value) for token, value in bias.items()}


def nesting(value: object) -> int:
    """How deep its lists and maps go."""
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, Mapping | list | tuple)]:
        depth += 1
        level = [item for each in level for item in (each.values() if isinstance(each, Mapping) else each)]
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
class StructuredOutputs(Checked):
    """The form that an answer must have. Set exactly one field."""

    _error = RequestError
    json: str | dict[str, Any] | None = setting(None, _SCHEMA.or_none, "A JSON schema. It is kept as text.")
    json_object: bool = setting(False, BOOLEAN, "Any JSON object.")
    regex: str | None = setting(None, _GRAMMAR_TEXT.or_none)
    choice: tuple[str, ...] = setting((), listed(_SHORT_TEXT, 4096), "One of these texts.")
    grammar: str | None = setting(None, _GRAMMAR_TEXT.or_none, "In Lark's or GBNF's syntax.")

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [field.name for field in fields(self)]
        if sum(bool(getattr(self, name)) for name in names) != 1:
            raise RequestError(f"structured_outputs needs exactly one of {', '.join(names)}")


@dataclass(frozen=True, kw_only=True)
class TokenRange(Checked):
    """Prompt positions from `token_start` up to, but not including, `token_end`."""

    _error = RequestError
    token_start: int = setting(0, integer(0))
    token_end: int | None = setting(None, integer(1).or_none, "Unset: the prompt's end.")
    priority: int = setting(DEFAULT_RETENTION, _RETENTION, "Higher stays longer.")
    duration_ms: int | None = setting(None, _DURATION, "From release until the priority is 35 again.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token_end is not None and self.token_end <= self.token_start:
            raise RequestError(f"token_end ({self.token_end}) must be above token_start ({self.token_start})")


@dataclass(frozen=True, kw_only=True)
class KvCacheRetention(Checked):
    """How much a request's blocks are worth keeping."""

    _error = RequestError
    token_range_retention_configs: tuple[TokenRange, ...] = setting((), listed(nested(TokenRange), 64))
    decode_retention_priority: int | None = setting(None, _RETENTION.or_none)
    decode_duration_ms: int | None = setting(None, _DURATION)

    def __post_init__(self) -> None:
        super().__post_init__()
        for first, second in pairwise(sorted(self.token_range_retention_configs, key=lambda r: r.token_start)):
            if first.token_end is None or first.token_end > second.token_start:
                starts = f"{first.token_start} and {second.token_start}"
                raise RequestError(f"the retention ranges that start at {starts} overlap")
        if self.decode_duration_ms is not None and self.decode_retention_priority is None:
            raise RequestError("decode_duration_ms needs a decode_retention_priority to expire")

    def at(self, position: int, prompt_length: int) -> tuple[int, int | None] | None:
        """The priority and duration of a block that starts here, if the request sets them."""
        if position >= prompt_length:
            priority = self.decode_retention_priority
            return None if priority is None else (priority, self.decode_duration_ms)
        for span in self.token_range_retention_configs:
            if span.token_start <= position < (span.token_end or prompt_length):
                return span.priority, span.duration_ms
        return None


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Checked):
    """Everything about a request but its prompt."""

    _error = RequestError
    n: int = setting(1, integer(1, 128), "Choices to generate.")
    max_tokens: int | None = setting(None, integer(0).or_none, "Most tokens to make. Default: all that fit.")
    min_tokens: int = setting(0, integer(0), "Do not stop before this many.")
    temperature: float = setting(1.0, number(0, 100), "0 is greedy.")
    top_k: int = setting(0, integer(-1, 2**63 - 1), "Keep the k likeliest tokens. 0 and -1 keep all.")
    top_p: float = setting(
        1.0,
        NUMBER.where("a number above 0 and at most 1", lambda x: 0 < x <= 1),
        "Keep the likeliest tokens up to this much probability.",
    )
    min_p: float = setting(0.0, number(0, 1), "Drop tokens below this share of the likeliest's probability.")
    seed: int | None = setting(None, integer(-(2**63), 2**63 - 1).or_none, "Makes sampling repeatable.")
    presence_penalty: float = setting(0.0, number(-2, 2), "Subtracted from each token already generated.")
    frequency_penalty: float = setting(0.0, number(-2, 2), "Subtracted for each time that it was generated.")
    repetition_penalty: float = setting(1.0, number(0.01, 100), "Divides down tokens in the text so far.")
    logit_bias: dict[int, float] | None = setting(
        None, Rule("a map of at most 1024 token ids to numbers from -100 to 100", _parse_bias).or_none
    )
    stop: tuple[str, ...] = setting((), listed(_SHORT_TEXT, 64), "Stop before this text.")
    stop_token_ids: tuple[int, ...] = setting((), listed(_TOKEN, 1024), "Stop at these tokens.")
    ignore_eos: bool = setting(False, BOOLEAN, "Go on past the model's end-of-text tokens.")
    include_stop_str_in_output: bool = setting(False, BOOLEAN, "Keep the stop string in the text.")
    skip_special_tokens: bool = setting(True, BOOLEAN, "Leave special tokens out of the text.")
    add_special_tokens: bool | None = setting(
        None, BOOLEAN.or_none, "Let the tokenizer add BOS. Default: to text, but not to a chat."
    )
    truncate_prompt_tokens: int | None = setting(
        None, integer(-1).where("-1 or at least 1", bool).or_none, "Keep the last so many; -1: all that fit."
    )
    structured_outputs: StructuredOutputs | None = setting(
        None, nested(StructuredOutputs).or_none, 'The answer\'s form, as JSON: {"regex": "[0-9]+"}, say.'
    )
    logprobs: int | None = setting(
        None, integer(0, MAX_LOGPROBS).or_none, "Report each token's logprob, and this many likeliest."
    )
    prompt_logprobs: int | None = setting(None, integer(0, MAX_LOGPROBS).or_none, "The same for the prompt.")
    priority: int = setting(0, integer(-(2**31)), "Lower runs first, and may preempt higher.")
    cache_salt: str | None = setting(None, _SHORT_TEXT.or_none, "Share blocks only with the same salt.")
    kv_cache_retention: KvCacheRetention | None = setting(
        None, nested(KvCacheRetention).or_none, "How long its blocks stay cached, as JSON."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) must be at most max_tokens ({self.max_tokens})")


@dataclass(slots=True)
class Request:
    """One choice, checked against the model. With the tokens made so far, it is all that a worker needs."""

    id: str
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_ids: list[int]  # the caller's and the model's
    seed: int  # 64 bits; differs between a request's choices
    generated: list[int] = field(default_factory=list)  # by an earlier attempt, which this one continues
    grammar: str | None = None  # for llguidance
    quarantined_until: int = 0  # it is suspected of a crash, and shares no step before it has generated so many
    kv_source: str | None = None  # another worker, from which its blocks are worth pulling


@dataclass(frozen=True, slots=True)
class Logprob:
    """The model's own figures at one position, before temperature, penalties and bias."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # likeliest first


@dataclass(slots=True)
class Output:
    """What one step added to one request."""

    request_id: str
    offset: int  # tokens generated before these; -1 with an error
    tokens: list[int]
    cached_tokens: int
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # with the first output, from position 1
    finish_reason: str | None = None  # "stop" or "length"; or, with an `error`, "refused" or "failed"
    error: str | None = None
    queue_seconds: float = 0.0  # with the first output: its wait for its first step
    moved_tokens: int = 0  # with the first output: prompt tokens that were reused approximately, from other positions
