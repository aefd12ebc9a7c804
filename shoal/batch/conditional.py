"""Conditional writes: an object is replaced or deleted only if it is still as it was read.

S3 checks that itself, with `If-Match`. For other stores fsspec has only a conditional create, so there the object is
read again just before the write, which leaves a moment in which another writer goes unnoticed.
"""

from dataclasses import dataclass

import fsspec


@dataclass(frozen=True)
class ObjectVersion:
    """An object as it was read."""

    store: fsspec.AbstractFileSystem
    path: str
    data: bytes | None = None  # None if there was no such object
    etag: str | None = None  # None outside S3

    @classmethod
    def read(cls, store: fsspec.AbstractFileSystem, path: str) -> "ObjectVersion":
        store.invalidate_cache()
        try:
            # The ETag is read first. If a write comes in between, the condition then fails, and does not pass.
            etag = store.info(path)["ETag"] if "s3" in store.protocol else None
            return cls(store, path, bytes(store.cat_file(path)), etag)
        except FileNotFoundError:
            return cls(store, path)

    def replace(self, data: bytes | None) -> bool:
        """Write the object, or delete it for None. Return False, with nothing done, if it has changed meanwhile."""
        if self.data is not None and not self.etag and self.read(self.store, self.path) != self:
            return False
        try:
            self._write(data)
        except OSError:  # stores differ in how they report a failed condition
            if (now := self.read(self.store, self.path)) == self:
                raise
            return now.data == data  # if equal, the client lost the reply to this write and sent it again
        return True

    def _write(self, data: bytes | None) -> None:
        condition = {"IfMatch": self.etag} if self.etag else {}
        if data is not None:
            self.store.pipe_file(self.path, data, mode="create" if self.data is None else "overwrite", **condition)
        elif condition:  # s3fs's `rm_file` passes no argument on
            bucket, key, _ = self.store.split_path(self.path)
            self.store.call_s3("delete_object", Bucket=bucket, Key=key, **condition)
        else:
            self.store.rm_file(self.path)
