"""Loading a build of the C core."""

from types import SimpleNamespace

import pytest

from shoal import ConfigError
from shoal.kernels.cpu import Core


@pytest.mark.parametrize("symbols", [{}, {"shoal_abi_version": lambda: 0}], ids=["no version", "another version"])
def test_a_library_from_another_version_is_refused(symbols):
    with pytest.raises(ConfigError, match=r"core-avx2\.so\) were built from another version.*install Shoal again"):
        Core("avx2", SimpleNamespace(**symbols))
