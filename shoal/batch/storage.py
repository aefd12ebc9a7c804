"""Local paths and object-store URLs, through fsspec, and the errors of using them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shoal.errors import ShoalError


class BatchError(ShoalError):
    """A batch job cannot start or continue, because of its input or its output."""


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    """Turn any storage exception into a BatchError that says "cannot `action`".

    It catches them all, because the stores' clients have no exception class in common.
    """
    try:
        yield
    except ShoalError:
        raise
    except Exception as error:
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", None)
        raise BatchError(f"cannot {action}: {reason or error}") from None


@dataclass(frozen=True)
class Location:
    """A file or folder: the filesystem that it is on, and its path there."""

    name: str  # as the user wrote it
    store: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def parse(cls, name: str) -> "Location":
        if "://" not in name:
            return cls(name, LocalFileSystem(), os.path.abspath(os.path.expanduser(name)))
        with storage_errors(f"use {name}"):
            return cls(name, *fsspec.url_to_fs(name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalFileSystem)
