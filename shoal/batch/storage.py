"""Paths and URLs, as fsspec sees them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shoal.errors import ShoalError


class BatchError(ShoalError):
    """The job cannot start, or cannot go on, with this input and this output."""


@contextmanager
def failing_to(action: str) -> Iterator[None]:
    """Each store's client has exceptions of its own, with no base class in common."""
    try:
        yield
    except ShoalError:
        raise
    except Exception as error:
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", None)
        raise BatchError(f"cannot {action}: {reason or error}") from None


@dataclass(frozen=True)
class Location:
    name: str  # as the user wrote it
    store: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def find(cls, name: str) -> "Location":
        if "://" not in name:
            return cls(name, LocalFileSystem(), os.path.abspath(os.path.expanduser(name)))
        with failing_to(f"use {name}"):
            return cls(name, *fsspec.url_to_fs(name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalFileSystem)
