"""Read JSON Lines: one object a line, whose keys are the columns.

Python's parser does it. Arrow's is faster, but it rounds ids of over 19 digits, turns some text
into times, and refuses a key that holds both numbers and words.
"""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ffm_gpu.data.budget import check_width, explain_long_line
from ffm_gpu.data.dialect import find_encoding
from ffm_gpu.data.table import Table
from ffm_gpu.errors import DataError

# An array or a comment counts too, so that it is refused as bad JSON and not as bad CSV.
_START = re.compile(r'\ufeff?(\s*(#|//|```).*\n)*\s*(\[\s*)?\{\s*["}]')
_LARGEST_CHUNK = 2**20  # As Python objects, text takes ten times its size.


def is_json(start: str) -> bool:
    return bool(_START.match(start))


@dataclass(frozen=True)
class JsonLines:
    """The rows of a file, which `open` gives from its start."""

    source: str
    open: Callable[[], io.BufferedReader]
    encoding: str | None
    chunk_bytes: int
    line_limit: int

    def list_keys(self) -> list[str]:
        """List the keys of all lines, since writers such as Spark leave a null's key out."""
        keys: dict[str, None] = {}
        for records in self._parse():
            keys |= dict.fromkeys(chain.from_iterable(records))
            check_width(self.source, len(keys))
        return list(keys)

    def read(self, keys: Sequence[str], most_cells: int) -> Iterator[Table]:
        """Read tables of about `most_cells` cells. Every row gets a cell for each of the `keys`."""
        n_rows, size = 0, most_cells // max(1, len(keys)) + 1
        for records in self._parse():
            for start in range(0, len(records), size):
                part = records[start : start + size]
                columns = {key: [record.get(key) for record in part] for key in keys}
                yield Table.of(columns, self.source).numbered_from(n_rows + 1).in_arrow()
                n_rows += len(part)

    def _parse(self) -> Iterator[list[dict[str, Any]]]:
        """The objects of a chunk of lines at a time."""
        with self.open() as file:
            text, n_lines = io.TextIOWrapper(file, find_encoding(file.peek(), self.encoding)), 0
            while chunk := text.read(min(self.chunk_bytes, _LARGEST_CHUNK)):
                rest = text.readline(self.line_limit + 1)
                if len(rest) > self.line_limit:
                    number = n_lines + chunk.count("\n") + 1
                    complaint = explain_long_line(self.line_limit)
                    raise DataError(f"{self.source} line {number}: {complaint}")
                lines = (chunk + rest).removesuffix("\n").split("\n")
                lines[0] = lines[0].removeprefix("\ufeff")
                if (records := _load_objects(lines)) is None:
                    place = next(p for p, line in enumerate(lines) if _load_objects([line]) is None)
                    number, line = n_lines + place + 1, lines[place].strip()
                    raise DataError(
                        f"{self.source} line {number}: got {line!r:.60}; "
                        "write one whole JSON object on each line, as pandas' to_json does with "
                        "orient='records' and lines=True."
                    )
                n_lines += len(lines)
                yield records


def _load_objects(lines: list[str]) -> list[dict[str, Any]] | None:
    """Parse lines in one call, which is twice as fast. None unless each is an object or blank."""
    filled = [line for line in lines if not line.isspace() and line]
    try:
        records: list[Any] = json.loads(f"[{','.join(filled)}]", strict=False)
    except (ValueError, RecursionError):
        return None
    return records if len(records) == len(filled) and set(map(type, records)) <= {dict} else None
