"""Sum arrays over several GPUs with NCCL, on the stream that is current."""

import importlib
import socket
from collections.abc import Callable
from typing import Any

from ffm_gpu.arrays import Array, import_cupy
from ffm_gpu.errors import DeviceError


def identify_gpu() -> str:
    """A name of the current GPU that no other has, whichever GPUs a process can see."""
    return f"{socket.gethostname()}/{import_cupy().cuda.Device().pci_bus_id}"


class Communicator:
    """One rank's end. All ranks make theirs together, each on a GPU of its own.

    `all_gather` gives every rank's argument, in the order of the ranks.
    """

    def __init__(self, rank: int, all_gather: Callable[[Any], list[Any]]) -> None:
        self._cupy, self._nccl = import_cupy(), importlib.import_module("cupy.cuda.nccl")
        if not self._nccl.available:
            raise DeviceError(
                "Several GPUs need NCCL, which cannot be loaded; install ffm_gpu on the workers "
                "with the extra dask-cuda12 or dask-cuda13."
            )
        ids = all_gather(self._nccl.get_unique_id() if rank == 0 else None)
        self._communicator = self._nccl.NcclCommunicator(len(ids), ids[0], rank)

    def add_up(self, numbers: Array) -> None:
        """Replace float32 `numbers` by their sums over the ranks. The host does not wait."""
        nccl, address = self._nccl, numbers.data.ptr
        stream = self._cupy.cuda.get_current_stream().ptr
        self._communicator.allReduce(
            address, address, numbers.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream
        )

    def abort(self) -> None:
        """End any sum that waits for a rank that will not come. Any thread may call it."""
        self._communicator.abort()
