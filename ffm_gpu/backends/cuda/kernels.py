"""Compile the files of `kernels/`, and pack the arguments that their kernels take."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.rows import Rows

SOURCES = Path(__file__).parents[2] / "kernels"

Constants = tuple[tuple[str, int], ...]


@cache
def hash_sources() -> str:
    """The SHA-256 of all of `kernels/`, joined in the order of the names."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(SOURCES.iterdir())))).hexdigest()


def compile_options(constants: Constants) -> tuple[str, ...]:
    # CuPy's disk cache is keyed by the options, but does not notice an edited header.
    fixed = ("--std=c++17", f"-I{SOURCES}", f"-DSOURCES_HASH=h{hash_sources()}")
    return (*fixed, *(f"-D{name}={value}" for name, value in constants))


@cache
def load_kernel(cupy: Any, file: str, name: str, constants: Constants = ()) -> Any:
    """The kernel `name`, ready to be called as `kernel((blocks,), (threads,), arguments)`."""
    return _load_module(cupy, file, constants).get_function(name)


@cache
def _load_module(cupy: Any, file: str, constants: Constants) -> Any:
    return cupy.RawModule(code=f'#include "{file}"', options=compile_options(constants))


def pack(**members: Any) -> Array:
    """A C struct with these members, in this order, which CuPy passes by value.

    NumPy scalars keep their type. Device arrays and None become pointers, so the caller must
    keep the arrays alive until the launch.
    """
    values = tuple(
        member
        if isinstance(member, np.generic)
        else np.uintp(0 if member is None else member.data.ptr)
        for member in members.values()
    )
    struct = np.array([values], dtype=_struct_type(tuple(members), tuple(map(type, values))))
    # CuPy would describe every member anew at each launch, which triples the launch's cost.
    return struct.view((np.void, struct.itemsize))


@cache
def _struct_type(names: tuple[str, ...], types: tuple[type, ...]) -> Any:
    return np.dtype(list(zip(names, types, strict=True)), align=True)


def pack_rows(rows: Rows, order: Array | None = None) -> Array:
    """The `Rows` of `rows.cuh`. Only `normalize`, which reads no ids, meets ids of 64 bits."""
    return pack(
        features=rows.features if rows.features.dtype == np.int32 else None,
        values=rows.values,
        offsets=rows.offsets,
        fields=rows.fields,
        order=order,
        n_columns=np.int32(rows.features.shape[1] if rows.is_grid else 0),
        unit=np.float32(rows.unit),
    )
