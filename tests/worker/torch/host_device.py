"""Real shared memory of the host, standing in for a GPU's, so that pools can be tested anywhere."""

import ctypes
import mmap
import os

import numpy as np

from pscluster.worker.runtime.pool.device import Block

NAME = "stand-in-for-a-gpu"


def values_of(block):
    return np.ctypeslib.as_array((ctypes.c_float * block.values).from_address(block.address))


class HostDevice:
    """A `SharedDevice`. A block that has been freed is unmapped, so any later use of it kills the process."""

    def __init__(self):
        self.mappings = {}

    def allocate(self, values):
        descriptor = os.memfd_create(NAME)
        os.ftruncate(descriptor, 4 * values)
        return self.open(descriptor, values), descriptor

    def open(self, descriptor, values):
        mapping = mmap.mmap(descriptor, 4 * values)
        block = Block(ctypes.addressof(ctypes.c_char.from_buffer(mapping)), values)
        self.mappings[block] = mapping
        return block

    def free(self, block):
        self.mappings.pop(block).close()

    def upload(self, host, block):
        values_of(block)[:] = host

    def download(self, block, host):
        host[:] = values_of(block)

    def average(self, parts, scales, targets):
        arrays = [values_of(part) for part in parts]
        culprits = [index for index, array in enumerate(arrays) if not np.isfinite(array).all()]
        with np.errstate(all="ignore"):
            total = sum(np.float32(scale) * array for scale, array in zip(scales, arrays, strict=True))
        for target in targets:
            values_of(target)[:] = total
        return None if np.isfinite(total).all() else culprits

    def array(self, block):
        """The layer engine asks for this besides."""
        return values_of(block)

    # These two are what the PyTorch adapter asks for besides.

    def tensor(self, block):
        import torch

        return torch.from_numpy(values_of(block))

    def trim(self):
        pass

    def synchronize(self):
        pass
