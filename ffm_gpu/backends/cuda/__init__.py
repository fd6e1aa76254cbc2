"""The backend that runs the CUDA C of `kernels/` through CuPy."""

from ffm_gpu.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
