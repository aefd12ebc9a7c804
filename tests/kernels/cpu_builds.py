"""Builds of the C core that this processor cannot run as they are: Arm's under QEMU, and AVX-512 in plain C."""

import ast
import ctypes
import mmap
import os
import platform
import select
import shutil
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from shoal.kernels.cpu import Core, available_cores

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SOURCE = ROOT / "shoal/kernels/cpu/src/core.c"

_SHARED_BYTES = 16 << 30  # sparse: only what is touched takes memory
_PATIENCE_SECONDS = 60  # for one program
_GUARD_BYTES = 4096
_GUARD = 0xFF  # NaN in every float type


def _setup_flags(name):
    """A list of flags from setup.py, which is read and not imported, since setuptools need not be installed."""
    for statement in ast.parse((ROOT / "setup.py").read_text()).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
            return ast.literal_eval(statement.value)
    raise LookupError(f"setup.py sets no {name}")


def _require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"this build needs {' and '.join(missing)} on the PATH")


def _compile(compiler, output, *arguments):
    command = [compiler, *_setup_flags("FLAGS"), *arguments, SOURCE, "-lm", "-o", output]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return output


def emulated_avx512(folder, *, bf16):
    """The AVX-512 build, on AVX2. It checks the logic at 16 lanes, but not the real instructions or the optimiser."""
    _require("gcc")
    if "avx2" not in [core.name for core in available_cores()]:
        pytest.skip(f"AVX-512 is emulated on AVX2, which this {platform.machine()} has no build for")
    flags = [*_setup_flags("AVX2"), "-Og", "-Wno-psabi", "-include", HERE / "cpu_avx512.h", *["-DWITH_BF16"] * bf16]
    core = Core("emulated", ctypes.CDLL(_compile("gcc", folder / "core.so", *flags, "-shared", "-fPIC")))
    assert core.bf16_dot == bf16
    return core


@contextmanager
def emulated_neon(folder):
    _require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    if sys.platform != "linux":
        pytest.skip("QEMU runs single programs on Linux only")
    server = _compile("aarch64-linux-gnu-gcc", folder / "server", "-static", HERE / "cpu_server.c")
    with open(os.memfd_create("shoal-test"), "rb") as file:
        os.ftruncate(file.fileno(), _SHARED_BYTES)
        # The oldest 64-bit core, so that an instruction from a later extension would trap.
        command = ["qemu-aarch64", "-cpu", "cortex-a53", server, str(file.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[file.fileno()]) as qemu:
            try:
                yield RemoteCore(qemu, mmap.mmap(file.fileno(), _SHARED_BYTES))
            finally:
                qemu.kill()


class RemoteCore:
    """A core in another process: see cpu_server.c.

    Memory from `allocate` is shared with it. Any other that a program names is copied there and back, between
    guards that must come through unchanged.
    """

    name = "remote"

    def __init__(self, server, memory):
        self._server = server
        self._mapping = memory
        self._memory = torch.frombuffer(memory, dtype=torch.uint8)
        self._used = 0
        self._remote_base, self.panel, bf16_dot = self._receive(3)
        self.bf16_dot = bool(bf16_dot)

    def _receive(self, count):
        if not select.select([self._server.stdout], [], [], _PATIENCE_SECONDS)[0]:
            self._server.kill()  # so that the tests after this one fail at once
            pytest.fail(f"the core gave no answer in {_PATIENCE_SECONDS} s")
        data = self._server.stdout.read(8 * count)
        assert data, f"the core's process ended with status {self._server.wait()}"
        return struct.unpack(f"{count}q", data)

    def clear(self):
        """Take back all memory."""
        self._mapping.madvise(mmap.MADV_REMOVE)
        self._used = 0

    def allocate(self, size):
        start = (self._used + 63) // 64 * 64 + _GUARD_BYTES
        self._used = start + size + _GUARD_BYTES
        self._memory[start - _GUARD_BYTES : start] = self._memory[start + size : self._used] = _GUARD
        return self._memory[start : start + size]

    def _remote(self, tensor):
        return self._remote_base + tensor.data_ptr() - self._memory.data_ptr()

    def run(self, program, threads):
        used, copies, addresses = self._used, {}, {}
        # An empty tensor's address is 0, which must not turn every 0 in the program into an address.
        for tensor in filter(torch.numel, program.tensors):
            storage = tensor.untyped_storage()
            if storage.data_ptr() == self._memory.data_ptr():
                addresses[tensor.data_ptr()] = self._remote(tensor)
                continue
            if storage.data_ptr() not in copies:  # whole storages, so that views of one still overlap
                original = torch.empty(0, dtype=torch.uint8).set_(storage)
                copies[storage.data_ptr()] = original, self.allocate(len(original)).copy_(original)
            copy = copies[storage.data_ptr()][1]
            addresses[tensor.data_ptr()] = self._remote(copy) + tensor.data_ptr() - storage.data_ptr()

        # No size, and no double's bits, will equal a tensor's address.
        words = [addresses.get(word, word) for word in np.frombuffer(bytes(program.code), np.int64).tolist()]
        code = self.allocate(len(program.code))
        code.view(torch.int64).copy_(torch.tensor(words))
        self._server.stdin.write(struct.pack("3q", self._remote(code), program.length, threads))
        self._server.stdin.flush()
        assert self._receive(1) == (0,)

        for original, copy in copies.values():
            original.copy_(copy)
            start, end = copy.storage_offset(), copy.storage_offset() + len(copy)
            guards = torch.cat((self._memory[start - _GUARD_BYTES : start], self._memory[end : end + _GUARD_BYTES]))
            assert (guards == _GUARD).all(), "the core wrote outside a tensor"
        self._used = used
