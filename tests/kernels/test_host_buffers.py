"""The reused host memory for batches of KV blocks."""

import torch

from shoal.kernels.host_buffers import HostBuffers

SHAPE = (2, 1 << 20)


def test_memory_is_used_again_but_only_when_no_view_of_it_is_left():
    buffers = HostBuffers()
    array = buffers.empty(SHAPE)
    address, view = array.ctypes.data, torch.from_numpy(array[1:])[0].numpy()
    del array
    other = buffers.empty(SHAPE)
    assert other.ctypes.data != address
    del view
    assert buffers.empty((1, 1 << 20)).ctypes.data == address
    assert buffers.empty((3, 1 << 20)).shape == (3, 1 << 20)
