"""Loads the C kernel libraries that this processor supports, and runs recorded lists of ops (`Program`) on them."""

import ctypes
import struct
from enum import IntEnum, auto
from functools import cache
from pathlib import Path

from torch import Tensor

from shoal.errors import ConfigError

_ABI_VERSION = 2  # as in core.c
_FASTEST_FIRST = ("avx512bf16", "avx512", "avx2", "neon")
_WORDS_PER_OP = 40


class Opcode(IntEnum):
    """The ops of the C core, in the order of `OPS` in core.c."""

    EMBED = 0
    ADD_RMS_NORM = auto()
    RMS_NORM = auto()
    SIGMOID_GATE = auto()
    LINEAR = auto()
    QUANTIZE_INPUTS = auto()
    QUANTIZE_EXPERT_INPUTS = auto()
    HEAD_LINEAR = auto()
    ROUTE = auto()
    GROUP_BY_EXPERT = auto()
    EXPERT_LINEAR = auto()
    SUM_EXPERTS = auto()
    ROTATE_AND_STORE = auto()
    ROTATE_AND_STORE_LATENT = auto()
    SHIFT = auto()
    DELTA_NET = auto()
    LOGSUMEXP = auto()
    INTERLEAVED_GEMV = auto()
    GROUP_RMS_NORM = auto()
    SCALE_ROWS = auto()
    ADD_ROWS = auto()
    SOFT_CAP = auto()
    ADD_LAYER_NORM = auto()
    LORA_SHRINK = auto()
    LORA_LINEAR = auto()
    PACK_WEIGHTS = auto()
    PLAN_ATTENTION = auto()
    ATTENTION = auto()
    SAMPLE = auto()


Argument = Tensor | int | float | None


class Program:
    """A list of ops, in the form that core.c reads. It keeps alive the tensors whose addresses it holds."""

    def __init__(self) -> None:
        self.code = bytearray()
        self.length = 0
        self.tensors: list[Tensor] = []

    def append(self, opcode: Opcode, *arguments: Argument) -> None:
        self.tensors += [x for x in arguments if isinstance(x, Tensor)]
        words = [x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in arguments]
        layout = "".join("d" if isinstance(x, float) else "q" for x in arguments)
        self.code += struct.pack("q" + layout, opcode, *words).ljust(8 * _WORDS_PER_OP, b"\0")
        self.length += 1


class Core:
    """One build of the C core, for one instruction set."""

    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        if not hasattr(library, "shoal_abi_version") or library.shoal_abi_version() != _ABI_VERSION:
            raise ConfigError(
                f"the CPU kernels (core-{name}.so) were built from another version of Shoal: install Shoal again, "
                "with a C compiler present"
            )
        self.name = name
        self.panel: int = library.shoal_panel()  # columns in a panel of weights
        self.bf16_dot = bool(library.shoal_bf16_dot())  # it multiplies bfloat16 without converting it to float32
        self._run = library.shoal_run
        self._run.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)

    def run(self, program: Program, threads: int) -> None:
        """Run a program to its end. The GIL is released meanwhile."""
        if self._run(bytes(program.code), program.length, threads):
            raise MemoryError("the CPU kernels could not allocate their counters")


@cache
def available_cores() -> tuple[Core, ...]:
    """The builds that run here, fastest first: none without a C compiler at install time, or on an old processor."""
    libraries = (
        (name, ctypes.CDLL(str(path)))
        for name in _FASTEST_FIRST
        for path in Path(__file__).parent.glob(f"core-{name}.so")
    )
    return tuple(Core(name, library) for name, library in libraries if library.shoal_supported())
