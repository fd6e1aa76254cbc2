"""How long a line and how wide a table a file may have. See docs/files.md."""

from ffm_gpu.errors import DataError
from ffm_gpu.params import MAX_FIELDS

MAX_COLUMNS = 50_000
"""Of a file. Each takes time in every block, even if it is ignored."""

_LINES_PER_BUDGET = 64  # To parse a line takes ten times its size, and several may be under way.
_SAFE_LINE_BYTES = 2**21


def find_line_limit(budget_bytes: int) -> int:
    """The bytes that a line of JSON or of libffm text may take."""
    return max(budget_bytes // _LINES_PER_BUDGET, _SAFE_LINE_BYTES)


def explain_long_line(limit: int) -> str:
    return (
        f"it is longer than {limit:,} bytes; put each row on a line of its own, or raise "
        f"max_data_memory to {_LINES_PER_BUDGET} times the longest line."
    )


def check_width(source: str, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise DataError(
            f"{source} has over {MAX_COLUMNS:,} columns or keys, and a model has at most "
            f"{MAX_FIELDS:,} fields; drop some, or turn one-hot columns into one of ids."
        )
