"""The shape of one shard: the same model, with fewer heads and narrower MLPs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from shoal.errors import ConfigError
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.layers.attention import AttentionShape
from shoal.worker.layers.delta_net import DeltaShape
from shoal.worker.layers.mla import LatentShape
from shoal.worker.layers.mlp import ExpertsShape, MlpShape
from shoal.worker.models.decoder import DecoderShape
from shoal.worker.models.spec import ModelSpec
from shoal.worker.models.t5 import T5Shape

T = TypeVar("T")

_MOST_SUGGESTED = 256
_DIVIDED: dict[type, tuple[str, ...]] = {
    AttentionShape: ("heads", "kv_heads"),
    LatentShape: ("heads",),  # every shard keeps the whole latent
    DeltaShape: ("key_heads", "value_heads"),
    MlpShape: ("wide",),
    ExpertsShape: ("wide",),
    T5Shape: ("heads",),
}
_NESTED: dict[type, tuple[str, ...]] = {DecoderShape: ("mixers", "mlps"), ExpertsShape: ("shared",), T5Shape: ("mlp",)}


def layers(shape: object, kind: type[T]) -> Iterator[T]:
    """The parts of that kind, of which all in one model are equally large."""
    parts = (*shape.mixers, *shape.mlps) if isinstance(shape, DecoderShape) else ()
    return (part for part in parts if isinstance(part, kind))


def expert_count(spec: ModelSpec) -> int:
    """In each layer that has any."""
    return next((layer.experts for layer in layers(spec.shape, ExpertsShape)), 0)


def _divide(shape: T, shards: int) -> T:
    """Raises ArithmeticError if they do not divide it."""
    if isinstance(shape, tuple):
        return tuple(_divide(each, shards) for each in shape)  # type: ignore[return-value]
    changes: dict[str, object] = {name: _divide(getattr(shape, name), shards) for name in _NESTED.get(type(shape), ())}
    for name in _DIVIDED.get(type(shape), ()):
        size = getattr(shape, name)
        is_repeated = name == "kv_heads" and shards % size == 0  # several shards then keep the same head
        if size % shards and not is_repeated:
            raise ArithmeticError
        changes[name] = max(size // shards, 1)
    return replace(shape, **changes) if changes else shape  # type: ignore[type-var]


def _divides(shape: object, shards: int) -> bool:
    try:
        _divide(shape, shards)
    except ArithmeticError:
        return False
    return True


def shard_of(spec: ModelSpec, parallel: ParallelConfig) -> ModelSpec:
    """Its vocabulary and its number of experts stay, since logits and routing are over all of them."""
    if not _divides(spec.shape, parallel.tp_size):
        sizes = ", ".join(str(size) for size in range(1, _MOST_SUGGESTED + 1) if _divides(spec.shape, size))
        raise ConfigError(
            f"tensor_parallel_size {parallel.tp_size} does not divide this model's heads and widths. These do: {sizes}"
        )
    if parallel.ep_size > 1:
        if not (experts := expert_count(spec)):
            raise ConfigError("expert_parallel is for models with experts, and this has none: leave it unset")
        if experts % parallel.ep_size:
            sizes = ", ".join(str(size) for size in range(2, experts + 1) if experts % size == 0)
            raise ConfigError(
                f"{parallel.ep_size} workers do not divide this model's {experts} experts. These do: {sizes}"
            )
    shape = _divide(spec.shape, parallel.tp_size)
    return replace(spec, shape=shape, cache_specs=shape.cache_specs)
