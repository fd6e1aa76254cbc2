"""Fetch the records that will be needed soon while the row in hand is computed.

Prefetches stall the core when they come in a burst, and take its time even when they hit. So only
records that are unlikely to be in the cache are listed, and the arithmetic works the list off in
its inner loops: while it is at one column of its own records, it fetches that column of these.
"""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import LINE
from ffm_gpu.backends.cpu.native import Ints, Longs, Records, allocate, compiled
from ffm_gpu.backends.cpu.simd import prefetch, prefetch_near
from ffm_gpu.backends.cpu.views import Data, Model, get_record, get_row, get_span

MAX_ENTRIES = 512
"""How many entries of one row are looked at; the records of more would not stay in the cache."""

ROWS_AHEAD = 8
"""How early the entries and targets of a row are fetched."""

_N_RECENT = 512


class Lookahead(NamedTuple):
    """One thread's memory."""

    recent: Ints  # the last feature seen with each value of the low bits: a model of the cache
    cold: Ints  # entries of the next row whose features are not recent, counted from its first
    records: (
        Records  # room for the weights, the slot and the squares of each entry; a tile reads on
    )


class Wanted(NamedTuple):
    """A list of records to fetch."""

    records: Records
    n_records: int


def allocate_lookahead() -> Lookahead:
    return Lookahead(
        recent=allocate(_N_RECENT, np.int32),
        cold=allocate(MAX_ENTRIES, np.int32),
        records=allocate(3 * MAX_ENTRIES + LINE, np.uintp),
    )


@compiled
def want_next_row(
    model: Model, data: Data, ahead: Lookahead, order: Longs, place: int, stop: int
) -> Wanted:
    """List the cold entries of the row after `place`, and their records."""
    if place + 1 == stop:
        return Wanted(ahead.records, 0)
    first, last = get_span(data, get_row(order, place + 1))
    n_entries, n_cold = min(last - first, MAX_ENTRIES), 0
    for entry in range(n_entries):
        feature = data.features[first + entry]
        seen = ahead.recent + (feature & (_N_RECENT - 1))
        ahead.cold[n_cold], ahead.records[n_cold] = entry, get_record(model, feature)
        n_cold += seen[0] != feature
        seen[0] = feature
    cold = Wanted(ahead.records, n_cold)
    if data.fields and 2 * n_entries * model.stride < model.tail:
        # With under half of the fields, its columns are not those of the row in hand.
        for entry in range(first, first + n_entries):
            fetch_rest(cold, 0, data.fields[entry] * model.stride)
        fetch_rest(cold, 0, model.tail)
        return Wanted(ahead.records, 0)
    return cold


@compiled
def fetch_one(wanted: Wanted, index: int, column: int) -> None:
    """Fetch a line of one record. Past the end of the list, a harmless one, to save a branch."""
    prefetch(wanted.records[min(index, wanted.n_records)] + column)


@compiled
def fetch_rest(wanted: Wanted, index: int, column: int) -> None:
    """Fetch a line of each record from `index` on."""
    for later in range(index, wanted.n_records):
        prefetch(wanted.records[later] + column)


@compiled
def fetch_records(wanted: Wanted, start: int, n_records: int, width: int) -> int:
    """Fetch up to `n_records` whole records from `start` on, and give the index after them."""
    stop = min(start + n_records, wanted.n_records)
    for index in range(start, stop):
        for column in range(0, width, LINE):
            prefetch_near(wanted.records[index] + column)
    return stop


@compiled
def fetch_tails(wanted: Wanted, tail: int) -> None:
    """Fetch the linear weights, if they have a line to themselves, which no inner loop visits."""
    if tail % LINE == 0:
        fetch_rest(wanted, 0, tail)


@compiled
def fetch_entries(data: Data, order: Longs, place: int, stop: int) -> None:
    """Fetch the entries of a row that comes a little after `place`."""
    if data.offsets and place + 2 * ROWS_AHEAD < stop:
        prefetch(data.offsets + order[place + 2 * ROWS_AHEAD])
    if place + ROWS_AHEAD < stop:
        first, last = get_span(data, order[place + ROWS_AHEAD])
        for entry in range(first, last + LINE - 1, LINE):
            prefetch(data.features + entry)
            if data.values:
                prefetch(data.values + entry)
            if data.fields:
                prefetch(data.fields + entry)
