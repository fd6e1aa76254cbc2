"""A stand-in for `cupy.cuda.nccl`, whose ranks are processes that meet in a folder."""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from tests.emulator import cupy
from tests.emulator.arrays import find_array

available = True
NCCL_FLOAT32, NCCL_SUM = 7, 0

sums = []
"""How many numbers each all-reduce of this process had."""

_patch = pytest.MonkeyPatch()


def install(folder, shares_a_gpu=False):
    """Give this process an emulated GPU."""
    _patch.setitem(sys.modules, "cupy", cupy)
    _patch.setitem(sys.modules, "cupy.cuda.nccl", sys.modules[__name__])
    _patch.setattr(cupy.Device, "pci_bus_id", 0 if shares_a_gpu else os.getpid(), raising=False)
    _patch.setattr(cupy.Stream, "ptr", 0, raising=False)
    _patch.setattr(tempfile, "tempdir", str(folder))
    sums.clear()


def uninstall():
    _patch.undo()


def get_unique_id():
    return tempfile.mkdtemp()


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._size, self._folder, self._rank = ndev, Path(commId), rank
        self._n_calls, self._is_aborted = 0, False

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        """Like the real one, it waits for a missing rank until it is aborted."""
        sent, received = find_array(sendbuf).host, find_array(recvbuf).host
        assert (sent.dtype, sent.size, datatype, op) == (np.float32, count, NCCL_FLOAT32, NCCL_SUM)
        sums.append(count)
        self._n_calls += 1
        paths = [self._folder / f"{self._n_calls}-{rank}" for rank in range(self._size)]
        draft = paths[self._rank].with_suffix(".draft")
        sent.tofile(draft)
        draft.rename(paths[self._rank])
        while not all(path.exists() for path in paths):
            if self._is_aborted:
                return
            time.sleep(0.001)
        received[...] = sum(np.fromfile(path, np.float32) for path in paths)

    def abort(self):
        self._is_aborted = True
