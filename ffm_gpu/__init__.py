"""Field-aware Factorization Machines on CUDA and on CPUs."""

from ffm_gpu.dataset import Dataset

__all__ = ["Dataset"]
