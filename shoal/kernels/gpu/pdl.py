"""Programmatic dependent launch (PDL): on Hopper and later, a kernel is launched while the one before it still runs.

That hides the time between kernels, which is a large part of a decode step. In return, every kernel must call
`wait_for_inputs` before it reads or writes memory.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from shoal.kernels.gpu.dot import INTERPRETED

_FIRST_MAJOR_VERSION = tl.constexpr(9)
_LINE_BYTES = tl.constexpr(128)
_PREFETCHED_LINES = tl.constexpr(8)  # of each row: about what memory delivers while a small kernel runs


@cache
def _has_pdl(device: int) -> bool:
    """Whether the current GPU has it. `device` is that GPU's index, for the cache."""
    return bool(cuda_capability_geq(_FIRST_MAJOR_VERSION.value))


def launch_options() -> dict[str, bool]:
    """The option that turns PDL on, if the current GPU has it."""
    has_pdl = not INTERPRETED and _has_pdl(triton.runtime.driver.active.get_current_device())
    return {"launch_pdl": True} if has_pdl else {}


@triton.jit
def wait_for_inputs() -> None:
    """Wait until the last kernel has ended, and then let the next one be launched."""
    if not INTERPRETED and cuda_capability_geq(_FIRST_MAJOR_VERSION):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_rows(rows: tl.tensor, length: tl.tensor) -> None:
    """Start to bring the beginnings of some rows into L2. It reads no values, so it may precede `wait_for_inputs`."""
    if not INTERPRETED and cuda_capability_geq(_FIRST_MAJOR_VERSION):
        LINE: tl.constexpr = 8 * _LINE_BYTES // rows.dtype.element_ty.primitive_bitwidth
        lines = rows[:, None] + tl.minimum(tl.arange(0, _PREFETCHED_LINES) * LINE, length - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
