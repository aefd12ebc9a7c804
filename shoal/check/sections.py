"""The sections of `shoal check`: what each runs, and which may share the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from shoal.check import workers
from shoal.check.workers import FAMILIES, LLAMA_8B, SMALL, TOY
from shoal.config import EngineConfig
from shoal.kernels.checks import check_kernels, check_layer_kinds, check_quantized, time_kernels
from shoal.kernels.select import select_ops
from shoal.worker.build import validate
from shoal.worker.loading.checkpoint import Checkpoint

CPU_THREADS = 2  # of one section on the CPU kernels
_EXACT_GRAPHS = [(False, True), (False, False), (True, True), (True, False)]
# Estimates of a section's GPU memory, with its CUDA context. The larger ones place blocks beyond 32-bit offsets.
_GPU_GIB = {"kernels": 9, "layer-kinds": 14, "quantized": 3, "worker": 3, "families": 2, "startup": 3}


@dataclass(frozen=True)
class Section:
    """A check or a timing. `work` can be pickled, prints what it finds, and raises if it fails."""

    title: str  # a name from `SECTION_NAMES`, and then its variant
    work: Callable[[], object]
    gpu_bytes: int | None = None  # the most that it needs; None if it must have the machine to itself

    @property
    def name(self) -> str:
        return self.title.partition(",")[0]


def _run_on_backend(device: torch.device, dtype: torch.dtype, exact: bool, work: Callable[..., None]) -> None:
    work(select_ops(device, dtype, exact, CPU_THREADS))


def builtin_sections(device: torch.device) -> Iterator[Section]:
    """The sections that need no model. On a CPU they take toy sizes."""
    toy = device.type == "cpu"
    small, large = (TOY, TOY) if toy else (SMALL, LLAMA_8B)
    families = {family: replace(TOY, model_type=family, extra=extra) for family, extra in FAMILIES.items()}

    def section(name: str, dtype: torch.dtype, exact: bool, work: Callable[..., None], **arguments: object) -> Section:
        words = [name, str(dtype).removeprefix("torch."), "exact" if exact else "not exact"]
        words += [f"graphs {'on' if arguments['graphs'] else 'off'}"] if "graphs" in arguments else []
        run = partial(_run_on_backend, device, dtype, exact, partial(work, **arguments))
        gib = _GPU_GIB.get(name.partition(",")[0])
        return Section(", ".join(words), run, gib and gib << 30)

    for exact in (False, True):
        yield section("kernels", torch.bfloat16, exact, check_kernels, toy=toy)
    for dtype, exact in ((torch.float16, False), (torch.float32, True)):  # each new shape is slow to compile
        yield section("kernels", dtype, exact, check_kernels, toy=True)
    for exact in (False, True):
        yield section("layer-kinds", torch.bfloat16, exact, check_layer_kinds, toy=toy)
    for exact in (False, True):
        yield section("quantized", torch.bfloat16, exact, check_quantized, toy=toy)
    for exact, graphs in _EXACT_GRAPHS[2:] if toy else _EXACT_GRAPHS:  # the CPU kernels have only one mode
        yield section("worker", torch.bfloat16, exact, workers.check_worker, shape=small, graphs=graphs)
    yield section("worker", torch.float32, True, workers.check_worker, shape=small, graphs=True)
    for family, shape in families.items():
        yield section(f"families, {family}", torch.float32, True, workers.check_family, shape=shape)
    for exact in (False, True):
        yield section("startup, llama", torch.bfloat16, exact, workers.check_startup, shape=small)
    for family, shape in families.items():
        yield section(f"startup, {family}", torch.bfloat16, True, workers.check_startup, shape=shape)
    for exact in (False, True):
        yield section("kernel-speed", torch.bfloat16, exact, time_kernels, toy=toy)
    yield section("host-copies", torch.bfloat16, False, workers.time_host_copies, shape=large, blocks=256)
    for exact, graphs in _EXACT_GRAPHS[:3]:
        scale = 16 if toy else 1
        yield section(
            "model-speed", torch.bfloat16, exact, workers.time_worker, shape=large, graphs=graphs, scale=scale
        )


def model_section(config: EngineConfig, device: torch.device) -> Section:
    """The start-up check of a user's model. Its files are fetched here, so that no download counts as a timeout."""
    checkpoint = Checkpoint.from_config(config)
    validate(config, checkpoint)
    if config.load_format != "dummy":
        checkpoint.weight_files()
    return Section(f"model, {config.model}", partial(workers.check_model, config, checkpoint, device, CPU_THREADS))
