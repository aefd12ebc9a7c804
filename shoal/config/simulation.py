"""The settings of `shoal simulate`."""

from dataclasses import dataclass

from shoal._fields import (
    POSITIVE_SIZE,
    Settings,
    number,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class SimulationConfig(Settings):
    """The speeds and sizes that stand in for a GPU and a model in `shoal simulate`."""

    prefill_tokens_per_second: float = setting(20_000, number(1, 1e12), "Each worker's prefill throughput.")
    decode_step_ms: float = setting(15, number(0, 1e6), "The time of one decode step, which makes one output token.")
    kv_bytes_per_token: int = setting(
        128 << 10,
        POSITIVE_SIZE,
        "The size of one token's KV cache, by which the host tier's capacity and transfer times are worked out.",
    )
    host_bytes_per_second: int = setting(
        25 * 10**9, POSITIVE_SIZE, "The bandwidth of onboarding blocks from the host tier."
    )
    startup_seconds: float = setting(
        60.0, number(0, 86_400), "Autoscaling: the time from adding a worker until it is ready, with its node's start."
    )
