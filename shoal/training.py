"""The arguments of a trainer's calls (update, pause and sleep), which every interface validates alike."""

from dataclasses import dataclass

from shoal._fields import TEXT, Rule, Settings, choice, integer, list_of, setting
from shoal.errors import RequestError

FIRST_WEIGHT_VERSION = "default"  # of the weights that the engine started with, as in vLLM

# What becomes of the requests in flight: they finish first, end with their tokens so far, or go on afterwards.
WAIT, ABORT, KEEP = "wait", "abort", "keep"
WEIGHTS, KV_CACHE = SLEEP_TAGS = "weights", "kv_cache"  # the parts of a worker's memory, in the order of waking

_MODE = choice(WAIT, ABORT, KEEP)
_LABEL = TEXT.where("text of 1 to 128 characters, or an integer", lambda text: len(text) <= 128)
_VERSION = Rule(_LABEL.expected, lambda value: _LABEL.parse(str(value) if type(value) is int else value))


@dataclass(frozen=True, kw_only=True)
class UpdateParams(Settings):
    """The arguments of `update_weights`, apart from the weights."""

    _error = RequestError
    version: str | None = setting(None, _VERSION.or_none)
    mode: str = setting(WAIT, _MODE)


@dataclass(frozen=True, kw_only=True)
class PauseParams(Settings):
    """The arguments of `pause`."""

    _error = RequestError
    mode: str = setting(ABORT, _MODE)


@dataclass(frozen=True, kw_only=True)
class SleepParams(Settings):
    """The arguments of `sleep`."""

    _error = RequestError
    level: int = setting(1, integer(1, 2))
    mode: str = setting(WAIT, _MODE)


@dataclass(frozen=True, kw_only=True)
class WakeUpParams(Settings):
    """The arguments of `wake_up`. No tags stand for all of them."""

    _error = RequestError
    tags: tuple[str, ...] = setting((), list_of(choice(*SLEEP_TAGS), len(SLEEP_TAGS)))
