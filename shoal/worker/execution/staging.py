"""Copies small arrays to and from the device without waiting for it."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor


def upload(values: npt.ArrayLike, dtype: type[np.number[Any]], device: torch.device) -> Tensor:
    """Start a copy of the values to the device. On a CPU the tensor may share the array's memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    # A copy from pageable memory would wait for the steps in flight.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. The result is valid once an event that is recorded after this call has passed."""
    return tensor.to("cpu", non_blocking=True)
