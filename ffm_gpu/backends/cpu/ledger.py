"""Keep track of the features in one share of a batch, and of their slots.

A feature may be updated as soon as the batch's last row that holds it has been scattered. So a
first pass over the ids opens an *account* for each feature and counts its uses. The account takes
a slot at its first use and is settled after its last, while its record is still in the cache. Most
features occur once, and these pass through the same few slots.
"""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import Layout
from ffm_gpu.backends.cpu.lookahead import MAX_ENTRIES, Lookahead, Wanted, fetch_entries
from ffm_gpu.backends.cpu.native import Floats, Ints, Longs, Records, allocate, compiled
from ffm_gpu.backends.cpu.simd import prefetch
from ffm_gpu.backends.cpu.slots import clear_slot, fetch_parts
from ffm_gpu.backends.cpu.update import Step, update_record
from ffm_gpu.backends.cpu.views import Data, Model, get_span
from ffm_gpu.rows import HOLE

HOLES, BIAS = 0, 1
"""The two accounts that every share has. That of the holes is never settled."""


class Ledger(NamedTuple):
    directory: Ints  # by feature, `HOLE` too: its account while counting, and otherwise 0
    accounts: Ints  # by entry of the share
    due: Ints  # the accounts whose last use is the row in hand
    n_accounts: Longs  # one number
    # By account.
    features: Ints
    n_uses: Ints  # that are still to come
    slots: Records
    masks: Longs  # 0 until the account has a slot
    # The stock of slots.
    memory: Floats
    returned: Records  # a stack
    n_returned: Longs  # one number
    n_issued: Longs  # one number: how many slots of `memory` this batch has reached


def count_accounts(layout: Layout, n_entries: int) -> int:
    """The most accounts that a share of `n_entries` can need."""
    return min(n_entries, layout.n_features) + 2


def allocate_ledger(layout: Layout, n_entries: int) -> Ledger:
    n_accounts = count_accounts(layout, n_entries) + 1  # Lists are written one past their end.
    return Ledger(
        directory=allocate(layout.n_features + 2, np.int32)[-HOLE:],
        accounts=allocate(n_entries, np.int32),
        due=allocate(n_accounts, np.int32),
        n_accounts=allocate(1, np.int64),
        features=allocate(n_accounts, np.int32),
        n_uses=allocate(n_accounts, np.int32),
        slots=allocate(n_accounts, np.uintp),
        masks=allocate(n_accounts, np.int64),
        memory=allocate(n_accounts * layout.width, np.float32),
        returned=allocate(n_accounts, np.uintp),
        n_returned=allocate(1, np.int64),
        n_issued=allocate(1, np.int64),
    )


@compiled
def open_accounts(
    model: Model, data: Data, ledger: Ledger, order: Longs, start: int, stop: int, end: int
) -> None:
    """Start afresh with the rows at `start:stop` of an `order` that goes on to `end`."""
    n_entries, n_accounts = 0, BIAS + 1
    for place in range(start, stop):
        fetch_entries(data, order, place, end)
        if place + 2 < end:
            first, last = get_span(data, order[place + 2])
            for entry in range(first, last):
                prefetch(ledger.directory + data.features[entry])
        first, last = get_span(data, order[place])
        for entry in range(first, last):
            feature = data.features[entry]
            account = ledger.directory[feature]
            is_new = (account == 0) & (feature != HOLE)  # No branch could predict this.
            account += is_new * n_accounts
            ledger.directory[feature] = ledger.accounts[n_entries] = account
            ledger.features[n_accounts] = feature
            n_accounts += is_new
            n_entries += 1
    ledger.features[HOLES], ledger.features[BIAS] = HOLE, model.n_features
    for account in range(n_accounts):
        ledger.directory[ledger.features[account]] = 0
        ledger.n_uses[account] = ledger.masks[account] = 0
    for entry in range(n_entries):
        ledger.n_uses[ledger.accounts[entry]] += 1
    ledger.n_uses[HOLES] += 1
    ledger.n_accounts[0], ledger.n_issued[0], ledger.n_returned[0] = n_accounts, 0, 0


@compiled
def reach_slot(ledger: Ledger, account: int, mask: int, width: int) -> Floats:
    """The slot of an account, ready to be added to in the parts of `mask`."""
    in_use = ledger.masks[account]
    if mask & ~in_use:
        if not in_use:
            ledger.slots[account] = _issue_slot(ledger, width)
        clear_slot(ledger.slots[account], mask & ~in_use, width)
        ledger.masks[account] = in_use | mask
    return ledger.slots[account]


@compiled
def _issue_slot(ledger: Ledger, width: int) -> Floats:
    """The slot that was returned last, which is in the cache, or else a new one."""
    if ledger.n_returned[0]:
        ledger.n_returned[0] -= 1
        return ledger.returned[ledger.n_returned[0]]
    ledger.n_issued[0] += 1
    return ledger.memory + (ledger.n_issued[0] - 1) * width


@compiled
def book_row(
    ledger: Ledger, accounts: Ints, n_entries: int, mask: int, width: int, slots: Records
) -> int:
    """Fill `slots` for the entries of a row. Lists the accounts that fall due, and counts them."""
    n_due = 0
    for entry in range(n_entries):
        account = accounts[entry]
        slots[entry] = reach_slot(ledger, account, mask, width)
        n_uses = ledger.n_uses[account] - 1
        ledger.n_uses[account], ledger.due[n_due] = n_uses, account
        n_due += n_uses == 0
    return n_due


@compiled
def settle(model: Model, ledger: Ledger, account: int, step: Step) -> None:
    """Update the feature of an account, and take its slot back."""
    slot = ledger.slots[account]
    update_record(model, ledger.features[account], slot, ledger.masks[account], step)
    ledger.returned[ledger.n_returned[0]] = slot
    ledger.n_returned[0] += 1


@compiled
def want_slots(ledger: Ledger, accounts: Ints, ahead: Lookahead, cold: Wanted) -> Wanted:
    """Add, to the records of the next row's cold entries, the slots that they already have."""
    n_records = cold.n_records
    for index in range(cold.n_records):
        account = accounts[ahead.cold[index]]
        cold.records[n_records] = ledger.slots[account]
        n_records += ledger.masks[account] != 0
    return Wanted(cold.records, n_records)


@compiled
def want_squares(model: Model, ledger: Ledger, n_due: int, mask: int, records: Records) -> Wanted:
    """List AdaGrad's squares for the accounts that are due; fetch the parts outside `mask` now."""
    n_records = min(n_due, MAX_ENTRIES) if model.squares else 0
    for index in range(n_records):
        account = ledger.due[index]
        offset, outside = ledger.features[account] * model.width, ledger.masks[account] & ~mask
        records[index] = model.squares + offset
        fetch_parts(model.squares + offset, outside, model.width)
        fetch_parts(model.table + offset, outside, model.width)
    return Wanted(records, n_records)
