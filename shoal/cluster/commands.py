"""The encoding of a batch of commands, in which requests share what they shared before.

The choices of one request hold the same prompt, parameters and grammar objects. Encoding each request by itself would
multiply a schema of 256 kB by 2,048, on the wire and in the worker, and decoding would validate it as many times.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, get_type_hints

import msgspec

from shoal.cluster.messages import Command, decode, encode
from shoal.request import Request

_SHARED = ("prompt", "params", "stop_ids", "grammar")
_TYPES = get_type_hints(Request)
_FIELDS = [field.name for field in fields(Request)]
# A request, with an index into `_Batch.shared` in place of each shared field.
_Packed: Any = msgspec.defstruct("_Packed", [(x, int if x in _SHARED else _TYPES[x]) for x in _FIELDS], array_like=True)
_Shared: Any = msgspec.defstruct("_Shared", [(name, list[_TYPES[name]]) for name in _SHARED])  # type: ignore[valid-type]


@dataclass
class _Batch:
    shared: _Shared  # each field's distinct values
    commands: list[_Packed | str]


def encode_commands(commands: Iterable[Command]) -> bytes:
    shared: dict[str, list[object]] = {name: [] for name in _SHARED}
    indices: dict[tuple[str, int], int] = {}

    def pack(name: str, value: object) -> object:
        if name not in shared:
            return value
        if (key := (name, id(value))) not in indices:
            indices[key] = len(shared[name])
            shared[name].append(value)
        return indices[key]

    packed = [
        each if isinstance(each, str) else _Packed(*(pack(name, getattr(each, name)) for name in _FIELDS))
        for each in commands
    ]
    return encode(_Batch(_Shared(**shared), packed))


def decode_commands(data: bytes) -> list[Command]:
    batch = decode(data, _Batch)

    def unpack(packed: Any) -> Request:
        values = msgspec.structs.asdict(packed)
        return Request(**values | {name: getattr(batch.shared, name)[values[name]] for name in _SHARED})

    return [each if isinstance(each, str) else unpack(each) for each in batch.commands]
