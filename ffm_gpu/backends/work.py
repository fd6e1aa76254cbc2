"""How much work a fit is, and how fast each kind of device does it.

Work is counted in updates of one weight. All figures are fixed and none is timed, so that one seed
gives one model on each kind of device, however busy the machine is.
"""

from ffm_gpu.backends.base import Layout

CORE_WORK_PER_SECOND = 4e9
"""About what one core does on the workloads of bench/results/cpu.json."""

# An H100 (bench/results/gpu.json) trains each workload 94 to 161 times as fast as that core.
_GPU_SPEED = 90.0

# What a GPU costs beside its work. These are estimates. The start covers importing CuPy, making a
# context and compiling CuPy's own kernels. Each shape of model compiles two files of ours.
_START_SECONDS, _SECONDS_PER_SHAPE, _SECONDS_PER_LAUNCH = 4.0, 1.2, 1e-5

_ENTRY_OVERHEAD = 64  # Finding an entry's record takes about as long as updating so many weights.
_CLASS_WORK = 1.5  # Each of several classes reads its weights twice, to score and then to step.


def count_row_work(n_entries: float, layout: Layout, n_scores: int = 1) -> float:
    """Count the work of training once on rows that have `n_entries` in all."""
    n_passes = 1 if n_scores == 1 else _CLASS_WORK * n_scores
    return n_passes * n_entries * (layout.width + _ENTRY_OVERHEAD)


def get_relative_speed(device: str) -> float:
    """Give the speed of a kind of device in CPU cores. Pass "auto" through `choose_device` first.

    A CPU counts as one core, however many it has. A GPU reaches its figure on rows that lie on it,
    in batches of thousands; reading and encoding them gets no faster.
    """
    return _GPU_SPEED if device.startswith("cuda") else 1.0


def is_faster_on_gpu(work: float, n_shapes: int, n_launches: float) -> bool:
    """Tell whether a GPU that has yet to compile its kernels is likely to end before a core."""
    on_core = work / CORE_WORK_PER_SECOND
    overhead = _START_SECONDS + n_shapes * _SECONDS_PER_SHAPE + n_launches * _SECONDS_PER_LAUNCH
    return on_core * (1 - 1 / _GPU_SPEED) > overhead
