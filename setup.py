"""Builds the CPU kernels once for each instruction set. All else is in pyproject.toml."""

import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("shoal/kernels/cpu/src")
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-pthread"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {"avx2": AVX2, "avx512": AVX512, "avx512bf16": [*AVX512, "-mavx512bf16"]}
BUILDS: dict[str, list[str]] = X86 if platform.machine() == "x86_64" else {"neon": []}


class BuildLibraries(build_ext):
    """They are plain libraries for ctypes, so their names carry no Python version."""

    def get_ext_filename(self, name: str) -> str:
        return name.replace(".", os.sep).replace("core_", "core-") + ".so"

    def build_extensions(self) -> None:
        self.parallel = None  # every build goes through one object file
        super().build_extensions()


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension(
                f"shoal.kernels.cpu.core_{name}",
                sources=[str(SOURCES / "core.c")],
                depends=[str(header) for header in SOURCES.glob("*.h")],
                extra_compile_args=FLAGS + flags,
                libraries=["m", "pthread"],
                optional=True,  # without a compiler, Shoal runs on the reference ops
            )
            for name, flags in BUILDS.items()
        ],
        cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
    )
