"""Keep track of the features in one share of a batch, and of the slots for their gradients.

A feature may be updated as soon as the batch's last row that holds it has been scattered. So a
first pass over the ids opens an *account* for each feature and counts its uses. The account takes
a slot at its first use and returns it after its last, when its record is still in the cache. Most
features occur once, and these pass through the same few slots.
"""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import LINE, Layout
from ffm_gpu.backends.cpu.native import Floats, Ints, Longs, Records, allocate, compiled
from ffm_gpu.backends.cpu.simd import store, zeros
from ffm_gpu.backends.cpu.update import Step, update_record
from ffm_gpu.backends.cpu.views import Data, Model, get_span, prefetch_entries, prefetch_record
from ffm_gpu.rows import HOLE

HOLES, BIAS = 0, 1
"""The two accounts that every share has. That of the holes is never settled."""

_NO_SLOT = -1


class Ledger(NamedTuple):
    directory: Ints  # by feature, from `HOLE`: its account while counting, and otherwise 0
    accounts: Ints  # by entry of the share
    n_accounts: Longs  # one number
    # By account.
    features: Ints
    n_uses: Ints  # that are still to come
    slot_numbers: Ints
    # Slots.
    memory: Floats
    n_made: Longs  # one number: slots that this batch has used
    n_free: Longs  # one number
    free: Ints  # a stack of slot numbers
    due: Ints  # the accounts whose last use is the row in hand


def count_accounts(layout: Layout, n_entries: int) -> int:
    """The most accounts that a share of `n_entries` can need."""
    return min(n_entries, layout.n_features) + 2


def allocate_ledger(layout: Layout, n_entries: int) -> Ledger:
    n_accounts = count_accounts(layout, n_entries) + 1  # Lists are written one past their end.
    return Ledger(
        directory=allocate(layout.n_features + 2, np.int32)[-HOLE:],
        accounts=allocate(n_entries, np.int32),
        n_accounts=allocate(1, np.int64),
        features=allocate(n_accounts, np.int32),
        n_uses=allocate(n_accounts, np.int32),
        slot_numbers=allocate(n_accounts, np.int32),
        memory=allocate(n_accounts * layout.width, np.float32),
        n_made=allocate(1, np.int64),
        n_free=allocate(1, np.int64),
        free=allocate(n_accounts, np.int32),
        due=allocate(n_accounts, np.int32),
    )


@compiled
def count_uses(model: Model, data: Data, ledger: Ledger, rows: Longs, n_rows: int) -> None:
    """Open the accounts of a share. Whether a feature is new cannot be predicted, so no branch."""
    n_entries, n_accounts = 0, BIAS + 1
    for place in range(n_rows):
        if place + 8 < n_rows:
            prefetch_entries(data, rows[place + 8])
        start, stop = get_span(data, rows[place])
        for entry in range(start, stop):
            feature = data.features[entry]
            account = ledger.directory[feature]
            is_new = (account == 0) & (feature != HOLE)
            account += is_new * n_accounts
            ledger.directory[feature] = ledger.accounts[n_entries] = account
            ledger.features[n_accounts] = feature
            n_accounts += is_new
            n_entries += 1
    for account in range(BIAS + 1, n_accounts):
        ledger.directory[ledger.features[account]] = 0
    for account in range(n_accounts):
        ledger.n_uses[account], ledger.slot_numbers[account] = 0, _NO_SLOT
    for entry in range(n_entries):
        ledger.n_uses[ledger.accounts[entry]] += 1
    ledger.n_uses[HOLES] += 1
    ledger.features[BIAS] = model.n_features
    ledger.n_accounts[0], ledger.n_made[0], ledger.n_free[0] = n_accounts, 0, 0


@compiled
def get_slot(ledger: Ledger, account: int, width: int) -> Floats:
    return ledger.memory + ledger.slot_numbers[account] * width


@compiled
def open_slot(ledger: Ledger, account: int, width: int) -> None:
    """Give an account a slot of zeros: the one that was returned last, or else a new one."""
    if ledger.n_free[0]:
        ledger.n_free[0] -= 1
        ledger.slot_numbers[account] = ledger.free[ledger.n_free[0]]
    else:
        ledger.slot_numbers[account] = ledger.n_made[0]
        ledger.n_made[0] += 1
    slot = get_slot(ledger, account, width)
    for column in range(0, width, LINE):
        store(slot + column, zeros(LINE))


@compiled
def book_row(model: Model, ledger: Ledger, accounts: Ints, n_entries: int, slots: Records) -> int:
    """Find the slot of each entry of a row, and list the accounts that are then due."""
    n_due = 0
    for entry in range(n_entries):
        account = accounts[entry]
        if ledger.slot_numbers[account] == _NO_SLOT:
            open_slot(ledger, account, model.width)
        slots[entry] = get_slot(ledger, account, model.width)
        n_uses = ledger.n_uses[account] - 1
        ledger.n_uses[account], ledger.due[n_due] = n_uses, account
        n_due += n_uses == 0
    if model.squares:
        for index in range(n_due):
            feature = ledger.features[ledger.due[index]]
            prefetch_record(model.squares + feature * model.width, model.width)
    return n_due


@compiled
def settle(model: Model, ledger: Ledger, account: int, step: Step) -> None:
    """Update the feature of an account, and take its slot back."""
    update_record(model, ledger.features[account], get_slot(ledger, account, model.width), step)
    ledger.free[ledger.n_free[0]] = ledger.slot_numbers[account]
    ledger.n_free[0] += 1
