"""The settings of `shoal bench`. A flag that `vllm bench serve` also has is named as it is there."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from shoal._fields import TEXT, Rule, Settings, integer, number, setting
from shoal.errors import ConfigError

_LENGTH = integer(1, 2**24)
_NOT_FOR_TRACES = ("num_prefixes", "prefix_len", "suffix_len", "output_len", "length_spread", "turns")
_ONLY_FOR_TRACES = ("speedup", "shrink")


def _parse_url(value: Any) -> str:
    url = urlsplit(TEXT.parse(value))
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError
    if url.query or url.fragment or "@" in url.netloc:
        raise ValueError
    return str(url.geturl()).rstrip("/").removesuffix("/v1")


@dataclass(frozen=True, kw_only=True)
class BenchConfig(Settings):
    """The server to measure, the workload to send, and its timing."""

    base_url: str = setting(
        "http://127.0.0.1:8000",
        Rule("an address such as http://127.0.0.1:8000, with no user or query", _parse_url, "URL"),
        "The server's HTTP address.",
    )
    model: str | None = setting(None, TEXT.or_none, "The model to request. Default: the first that the server lists.")
    num_prompts: int | None = setting(
        None, integer(1, 10**7).or_none, "Requests to send. Default: 64, or the whole trace."
    )
    request_rate: float | None = setting(None, number(1e-3, 1e6).or_none, "Requests per second, with Poisson arrivals.")
    max_concurrency: int | None = setting(
        None,
        integer(1, 2**16).or_none,
        "The most requests in flight. Default: 8, but no limit with --request-rate or --trace.",
    )
    num_prefixes: int = setting(4, integer(1), "The number of distinct prefixes that the prompts share.")
    prefix_len: int = setting(512, integer(0, 2**24), "Tokens in a shared prefix. With 0, conversations share nothing.")
    suffix_len: int = setting(128, _LENGTH, "Tokens in a prompt's unique suffix.")
    output_len: int = setting(64, _LENGTH, "Output tokens for each request.")
    length_spread: float = setting(
        0.0, number(0, 1), "Vary each suffix length and output length at random, by up to this fraction."
    )
    turns: int = setting(
        1, integer(1, 10_000), "Requests in a conversation. Each prompt is the previous one plus a new suffix."
    )
    trace: str | None = setting(
        None,
        Rule(TEXT.expected, TEXT.parse, "FILE").or_none,
        "Replay this Mooncake-format trace, in place of synthetic prompts.",
    )
    speedup: float | None = setting(None, number(1e-6, 1e9).or_none, "Run the trace's clock this many times as fast.")
    shrink: int = setting(
        1,
        integer(1, 512).where("a power of two from 1 to 512", lambda x: x.bit_count() == 1),
        "Divide the trace's lengths by this, to fit a small model.",
    )
    vocab_size: int = setting(256, integer(64), "Prompts are random token ids below this.")
    temperature: float = setting(1.0, number(0, 100), "The sampling temperature. 0 is greedy.")
    seed: int | None = setting(
        None,
        integer(0, 2**63 - 1).or_none,
        "The seed of the prompts and arrival times. Default: a new one, so that no earlier run's prompts are cached.",
    )
    num_warmups: int = setting(1, integer(0, 10_000), "Short requests to send first, which are not measured.")
    timeout: float = setting(
        600.0, number(1e-3, 1e6), "Fail a request if the server sends nothing for this many seconds."
    )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Construct it from the flags that were given, and refuse any that would have no effect."""
        for name in _NOT_FOR_TRACES if "trace" in values else _ONLY_FOR_TRACES:
            if name in values:
                why = "does not go with --trace, which gives the lengths" if "trace" in values else "needs --trace"
                raise ConfigError(f"--{name.replace('_', '-')} {why}")
        if "speedup" in values and "request_rate" in values:
            raise ConfigError("--speedup and --request-rate both say when requests start: give one of them")
        return super().from_dict(values)
