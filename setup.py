"""Builds the CPU kernels once for each instruction set. All else is in pyproject.toml."""

import copy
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
    """Builds the kernels as plain libraries for ctypes, in parallel and with no Python version in their names."""

    def get_ext_filename(self, name: str) -> str:
        return name.replace(".", os.sep).replace("core_", "core-") + ".so"

    def build_extensions(self) -> None:
        self.parallel = True  # one compiler for each core
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        # All builds compile the same source file, so each needs its own folder for the object file.
        command = copy.copy(self)
        command.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(command, extension)


class AnyPythonWheel(bdist_wheel):
    """Tags the wheel for any Python 3, since the libraries do not use Python's C API."""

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
