"""Named tensors as plain bytes, the form in which a weight update crosses processes.

torch is imported only to convert, so a process that passes an update on does not need it.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from shoal.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
NamedTensors = Mapping[str, "Tensor"] | Iterable[tuple[str, "Tensor"]]

BUCKET_BYTES = 64 << 20
_MAX_NAME_LENGTH, _MAX_RANK, _MAX_SIZE = 512, 8, 2**31
_ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("bfloat16", "float16", "int16"), 2),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("float64", "int64"), 8),
}


class TensorSpec(NamedTuple):
    """What is known of a tensor before its bytes arrive."""

    name: str
    dtype: str  # as torch names it, without "torch."
    shape: tuple[int, ...]

    @classmethod
    def checked(cls, name: object, dtype: str, shape: Sequence[int]) -> "TensorSpec":
        """Construct it from a caller's values, or raise RequestError."""
        if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
            raise RequestError(f"a tensor's name must be text of 1 to {_MAX_NAME_LENGTH} characters, not {name!r:.80}")
        if (dtype := dtype.removeprefix("torch.")) not in _ITEM_SIZES:
            raise RequestError(f"{name} is of type {dtype!r:.80}, which is none of {', '.join(_ITEM_SIZES)}")
        if len(shape) > _MAX_RANK or not all(0 <= size < _MAX_SIZE for size in shape):
            raise RequestError(f"{name} cannot have the shape {list(shape)!r:.80}")
        return cls(name, dtype, tuple(shape))

    @classmethod
    def of(cls, name: object, tensor: object) -> "TensorSpec":
        """Describe a caller's tensor, or raise RequestError if its values cannot be read."""
        import torch

        if not isinstance(tensor, torch.Tensor):
            raise RequestError(f"{name!r:.200} must be a torch.Tensor, not a {type(tensor).__name__}")
        if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
            raise RequestError(f"{name!r:.200} must be a dense tensor with all of its values: gather a sharded one")
        return cls.checked(name, str(tensor.dtype), tensor.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_SIZES[self.dtype]


def flat_bytes(tensor: "Tensor") -> "Tensor":
    """A tensor's values as [nbytes] uint8, which shares its memory if it is contiguous."""
    import torch

    return tensor.detach().contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class TensorBytes(NamedTuple):
    """One tensor of an update."""

    spec: TensorSpec
    data: npt.NDArray[np.uint8]  # [spec.nbytes]

    @classmethod
    def copy_of(cls, name: object, tensor: "Tensor") -> "TensorBytes":
        """Copy a caller's tensor at once, since a generator may reuse its memory for the next."""
        return cls(TensorSpec.of(name, tensor), flat_bytes(tensor).to("cpu", copy=True).numpy())

    def view(self) -> "Tensor":
        """A tensor over the same memory, which must not be written."""
        import torch

        dtype = getattr(torch, self.spec.dtype)
        if not len(self.data):
            return torch.empty(self.spec.shape, dtype=dtype)
        with warnings.catch_warnings(action="ignore"):  # that shared memory is read-only
            return torch.from_numpy(self.data).view(dtype).view(self.spec.shape)


Bucket = list[TensorBytes]  # tensors that are sent and stored together


def in_buckets(items: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    """Group tensors, in order, into runs that are large enough to be worth a call."""
    bucket, size = list[T](), 0
    for item in items:
        bucket.append(item)
        if (size := size + nbytes(item)) >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def named_pairs(tensors: NamedTensors) -> Iterator[tuple[str, "Tensor"]]:
    """The (name, tensor) pairs of a caller's argument. Raises RequestError if it is not made of those."""
    expected = "weights must be a folder, or named tensors such as model.state_dict() or model.named_parameters()"
    if not isinstance(tensors, Iterable):
        raise RequestError(f"{expected}, not a {type(tensors).__name__}")
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise RequestError(f"{expected}, but one item is a {type(pair).__name__}")
        yield pair[0], pair[1]


def copy_in_buckets(tensors: NamedTensors) -> Iterator[Bucket]:
    """Copy a caller's tensors to the host, one bucket at a time."""
    copies = (TensorBytes.copy_of(name, tensor) for name, tensor in named_pairs(tensors))
    return in_buckets(copies, lambda each: each.spec.nbytes)
