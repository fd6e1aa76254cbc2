"""Sum the gradients of the features that several shares of a batch hold.

A hash gives each feature an *owner* among the shares. Every share posts its accounts, sorted by
owner, so each owner reads and writes one run of each share's posts and nothing needs a lock. The
owner takes the shares in a fixed order, which makes the sums the same in every run.
"""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import LINE
from ffm_gpu.backends.cpu.ledger import BIAS, Ledger
from ffm_gpu.backends.cpu.native import Ints, Longs, Records, allocate, compiled
from ffm_gpu.backends.cpu.slots import add_slot, clear_slot, fetch_parts
from ffm_gpu.backends.cpu.update import Step, update_record
from ffm_gpu.backends.cpu.views import Model

_GOLDEN_RATIO = 0x9E3779B1  # of 2**32
_POSTS_AHEAD = 4


class Exchange(NamedTuple):
    n_shares: int
    capacity: int  # Share `s` has the posts from `s * capacity + 1`.
    bounds: Longs  # (n_shares, n_shares + LINE): where each owner's run of a share's posts starts
    # By post. The first post of a feature that its owner meets is the leader of the others.
    accounts: Ints
    features: Ints
    leaders: Ints  # 0 where no other share holds the feature
    n_followers: Ints
    slots: Records
    masks: Longs


def allocate_exchange(n_shares: int, n_accounts: int) -> Exchange:
    capacity = n_accounts + LINE
    n_posts = n_shares * capacity
    return Exchange(
        n_shares,
        capacity,
        bounds=allocate(n_shares * (n_shares + LINE), np.int64),
        accounts=allocate(n_posts, np.int32),
        features=allocate(n_posts, np.int32),
        leaders=allocate(n_posts, np.int32),
        n_followers=allocate(n_posts, np.int32),
        slots=allocate(n_posts, np.uintp),
        masks=allocate(n_posts, np.int64),
    )


@compiled
def _get_owner(feature: int, n_shares: int) -> int:
    return (feature * _GOLDEN_RATIO & 0xFFFFFFFF) * n_shares >> 32


@compiled
def _get_bounds(exchange: Exchange, share: int) -> Longs:
    return exchange.bounds + share * (exchange.n_shares + LINE)


@compiled
def _get_run(exchange: Exchange, owner: int, turn: int) -> tuple[int, int]:
    """An owner's posts in the share that it takes at `turn`. It starts with its own."""
    bounds = _get_bounds(exchange, (owner + turn) % exchange.n_shares)
    return bounds[owner], bounds[owner + 1]


@compiled
def post_accounts(exchange: Exchange, share: int, ledger: Ledger) -> None:
    """Post a share's accounts by a counting sort on their owners. A lone share posts none."""
    if exchange.n_shares == 1:
        exchange.bounds[0] = exchange.bounds[1] = 0
        return
    bounds, n_shares = _get_bounds(exchange, share), exchange.n_shares
    for owner in range(n_shares + 1):
        bounds[owner] = 0
    for account in range(BIAS, ledger.n_accounts[0]):
        bounds[_get_owner(ledger.features[account], n_shares)] += 1
    bounds[0] += share * exchange.capacity + 1
    for owner in range(n_shares):
        bounds[owner + 1] += bounds[owner]
    for account in range(BIAS, ledger.n_accounts[0]):
        feature = ledger.features[account]
        owner = _get_owner(feature, n_shares)
        bounds[owner] = post = bounds[owner] - 1
        exchange.accounts[post], exchange.features[post] = account, feature


@compiled
def match_posts(exchange: Exchange, owner: int, directory: Ints) -> None:
    """Find the leader of each of an owner's posts. `directory` is all zeros, before and after."""
    for turn in range(exchange.n_shares):
        start, stop = _get_run(exchange, owner, turn)
        for post in range(start, stop):
            feature = exchange.features[post]
            leader = directory[feature]
            leader += (leader == 0) * post
            directory[feature] = exchange.leaders[post] = leader
            exchange.n_followers[leader] += leader != post
    for turn in range(exchange.n_shares):
        start, stop = _get_run(exchange, owner, turn)
        for post in range(start, stop):
            directory[exchange.features[post]] = 0
            exchange.leaders[post] *= exchange.n_followers[exchange.leaders[post]] > 0


@compiled
def hold_shared(exchange: Exchange, share: int, ledger: Ledger) -> None:
    """Keep a share from settling the features that others hold too, by a use that never comes."""
    bounds = _get_bounds(exchange, share)
    for post in range(bounds[0], bounds[exchange.n_shares]):
        ledger.n_uses[exchange.accounts[post]] += exchange.leaders[post] != 0


@compiled
def post_slots(exchange: Exchange, share: int, ledger: Ledger) -> None:
    bounds = _get_bounds(exchange, share)
    for post in range(bounds[0], bounds[exchange.n_shares]):
        account = exchange.accounts[post]
        exchange.slots[post], exchange.masks[post] = ledger.slots[account], ledger.masks[account]


@compiled
def merge_posts(exchange: Exchange, owner: int, model: Model, step: Step) -> None:
    """Add each follower's slot to its leader's, and update the feature after the last."""
    for turn in range(1, exchange.n_shares):
        start, stop = _get_run(exchange, owner, turn)
        n_followers = _list_followers(exchange, start, stop)
        followers = exchange.accounts + start
        for index in range(-_POSTS_AHEAD, n_followers):
            if index + _POSTS_AHEAD < n_followers:
                _fetch_post(exchange, followers[index + _POSTS_AHEAD], model)
            if index >= 0:
                _merge_post(exchange, followers[index], model, step)


@compiled
def _list_followers(exchange: Exchange, start: int, stop: int) -> int:
    """Write the followers among the posts `start:stop` over their accounts, which have served."""
    n_followers = 0
    for post in range(start, stop):
        exchange.accounts[start + n_followers] = post
        n_followers += (exchange.leaders[post] != 0) & (exchange.leaders[post] != post)
    return n_followers


@compiled
def _merge_post(exchange: Exchange, post: int, model: Model, step: Step) -> None:
    leader, mask = exchange.leaders[post], exchange.masks[post]
    summed = exchange.slots[leader]
    clear_slot(summed, mask & ~exchange.masks[leader], model.width)
    add_slot(summed, exchange.slots[post], mask, model.width)
    exchange.masks[leader] |= mask
    exchange.n_followers[leader] -= 1
    if exchange.n_followers[leader] == 0:
        update_record(model, exchange.features[post], summed, exchange.masks[leader], step)


@compiled
def _fetch_post(exchange: Exchange, post: int, model: Model) -> None:
    leader, mask = exchange.leaders[post], exchange.masks[post]
    fetch_parts(exchange.slots[post], mask, model.width)
    fetch_parts(exchange.slots[leader], mask, model.width)
    if exchange.n_followers[leader] == 1:
        offset = exchange.features[post] * model.width
        fetch_parts(model.table + offset, mask, model.width)
        if model.squares:
            fetch_parts(model.squares + offset, mask, model.width)
