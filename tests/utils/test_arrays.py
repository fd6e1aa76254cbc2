import pyarrow as pa
import pytest

from ffm_gpu.utils.arrays import on_gpu


class OldArrowText:
    """Answers as an array of text does in pyarrow 19."""

    def __dlpack_device__(self):
        raise pa.ArrowTypeError("DataType is not compatible with DLPack spec: string")


@pytest.mark.parametrize("array", [OldArrowText(), pa.array(["a"]), pa.array([1, None])])
def test_what_dlpack_cannot_hold_is_on_the_host(array):
    assert not on_gpu(array)
