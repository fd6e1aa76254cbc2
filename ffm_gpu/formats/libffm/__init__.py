"""libffm text: one row a line, as `label field:feature:value field:feature:value ...`.

Reading cuts a file into `blocks` of whole lines. Threads run `parsing` on them, and `pieces` joins
the results; `diagnosis` explains a line that is refused. Writing runs `printing` on blocks of rows.
"""

from ffm_gpu.formats.libffm.reader import read_libffm
from ffm_gpu.formats.libffm.writer import write_libffm, write_numbers

__all__ = ["read_libffm", "write_libffm", "write_numbers"]
