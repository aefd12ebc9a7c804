"""An alias of the `shoal` command's entry point, `shoal.cli.main:main`.

pip writes the entry point into the `shoal` script at install time, so an older editable install imports it from here.
"""

from shoal.cli.main import main

__all__ = ["main"]
