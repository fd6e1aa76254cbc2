"""Rows that do not fit in memory. See docs/streaming.md.

block    a run of consecutive rows, as a Dataset
form     the layout and the types that all blocks of one spool share
spool    rows in temporary files, one for each array
window   the rows of an epoch that are in memory together, drawn from all over a spool
"""

from ffm_gpu.streaming.budget import Budget
from ffm_gpu.streaming.spool import Source, Spool, collect

__all__ = ["Budget", "Source", "Spool", "collect"]
