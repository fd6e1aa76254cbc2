"""Give each entry of a share its slot before the first row is learnt.

A shard has as many entries as the whole model, and a fraction of its arithmetic to hide their
bookkeeping behind. So the ledger is worked through in a pass of its own, while it stays in the
cache, and leaves a *booking* for each entry that the rows then read in order.
"""

from ffm_gpu.backends.cpu.ledger import BIAS, HOLES, Ledger
from ffm_gpu.backends.cpu.lookahead import MAX_ENTRIES, Lookahead, Wanted
from ffm_gpu.backends.cpu.native import Floats, Ints, Longs, compiled
from ffm_gpu.backends.cpu.slots import WHOLE, clear_slot
from ffm_gpu.backends.cpu.update import Step, update_record
from ffm_gpu.backends.cpu.views import Data, Model, get_span

# A booking is the number of a slot, followed by these two bits.
_IS_LAST = 1  # No later entry of the batch has the feature.
_IS_COLD = 2  # Its record and its slot are unlikely to be in the cache.
_N_FLAGS = 2

_WARM_USES = 64  # in a share, which keep a feature in the cache


@compiled
def book_share(
    model: Model, data: Data, ledger: Ledger, order: Longs, start: int, stop: int
) -> None:
    """Turn `ledger.accounts` into bookings. A slot is zeros when its account takes it."""
    # Two arrays that are idle until the end of this pass lend their room.
    by_account, returned, accounts = ledger.masks, ledger.due, ledger.accounts
    by_account[HOLES], n_issued, n_returned, newest = 0, 1, 0, BIAS
    for place in range(start, stop):
        first, last = get_span(data, order[place])
        oldest = newest + 1  # Accounts are numbered in the order of their first uses.
        for entry in range(last - first):
            newest = max(newest, accounts[entry])
        for account in range(oldest, newest + 1):
            is_reused = n_returned > 0
            n_returned -= is_reused
            slot = returned[n_returned] if is_reused else n_issued
            n_issued += not is_reused
            is_cold = ledger.n_uses[account] < _WARM_USES
            by_account[account] = (slot << _N_FLAGS) + _IS_COLD * is_cold
        for entry in range(last - first):
            account = accounts[entry]
            booking, n_uses = by_account[account], ledger.n_uses[account] - 1
            ledger.n_uses[account], accounts[entry] = n_uses, booking + _IS_LAST * (n_uses == 0)
            returned[n_returned] = booking >> _N_FLAGS
            n_returned += n_uses == 0
        accounts = accounts + (last - first)
    for account in range(BIAS + 1, newest + 1):
        ledger.slots[account] = get_slot(model, ledger, by_account[account])
        ledger.masks[account] = WHOLE
    for column in range(n_issued * model.width):
        ledger.memory[column] = 0
    ledger.n_issued[0] = n_issued


@compiled
def get_slot(model: Model, ledger: Ledger, booking: int) -> Floats:
    return ledger.memory + (booking >> _N_FLAGS) * model.width


@compiled
def want_row(
    model: Model, data: Data, ledger: Ledger, ahead: Lookahead, bookings: Ints, row: int
) -> Wanted:
    """List the records and slots of a row's cold entries, and the squares of those due."""
    first, last = get_span(data, row)
    n_cold = n_records = 0
    for entry in range(min(last - first, MAX_ENTRIES)):
        ahead.cold[n_cold] = entry
        n_cold += (bookings[entry] & _IS_COLD) != 0
    for index in range(n_cold):
        entry = ahead.cold[index]
        offset = data.features[first + entry] * model.width
        ahead.records[n_records] = model.table + offset
        ahead.records[n_records + 1] = get_slot(model, ledger, bookings[entry])
        ahead.records[n_records + 2] = model.squares + offset
        n_records += 2 + (bookings[entry] & _IS_LAST) * bool(model.squares)
    return Wanted(ahead.records, n_records)


@compiled
def settle_row(
    model: Model, features: Ints, ledger: Ledger, bookings: Ints, n_entries: int, step: Step
) -> None:
    """Update the features whose last use is this row, and leave their slots zero."""
    n_due = 0
    for entry in range(n_entries):
        ledger.due[n_due] = entry
        n_due += bookings[entry] & _IS_LAST
    for index in range(n_due):
        entry = ledger.due[index]
        slot = get_slot(model, ledger, bookings[entry])
        update_record(model, features[entry], slot, WHOLE, step)
        clear_slot(slot, WHOLE, model.width)
