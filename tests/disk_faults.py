"""A disk that takes no writes. File modes cannot make one, because root ignores them."""

import errno
import os
import sys
from contextlib import contextmanager
from functools import cache

_faults = {}  # folder -> (errno, the paths whose writes were refused)
_CHANGES = {"os.chmod", "os.mkdir", "os.remove", "os.rename", "os.symlink", "os.truncate", "os.utime"}


def _refuse_writes(event, arguments):
    if _faults and (event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        path = str(arguments[0])
        for folder, (number, refused) in list(_faults.items()):
            if f"{path}/".startswith(f"{folder}/") and not (event == "os.mkdir" and os.path.exists(path)):
                refused.append(path)
                raise OSError(number, os.strerror(number), path)


@contextmanager
def unwritable(folder, number=errno.EROFS):
    """Makes every change below a folder fail with this errno, in this process. Yields the paths that were refused."""
    _install_hook()
    _faults[folder] = (number, refused := [])
    try:
        yield refused
    finally:
        del _faults[folder]


@cache  # an audit hook cannot be removed
def _install_hook():
    sys.addaudithook(_refuse_writes)
