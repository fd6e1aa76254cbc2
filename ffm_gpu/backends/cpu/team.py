"""Threads that go through numbered phases together, inside compiled code.

A phase has one task for each share of the work, and starts when the phase before has ended. Each
thread claims the task of its own share, which keeps that share's memory in its cache, and then
any that a late thread has left. So no thread waits for one that is not at work, and any number of
threads, even one, finishes all the phases, with the same result.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ffm_gpu.backends.cpu.native import Longs, compiled

NO_TASK = -1

_SPACING = 16  # Counters lie two cache lines apart, because processors fetch lines in pairs.
_PATIENCE = 1000  # Polls before a thread looks for other work: some tens of microseconds.


class Team(NamedTuple):
    n_shares: int
    n_finished: Longs  # tasks that have ended, over all phases
    next_phases: Longs  # at `share * _SPACING`, the first phase that is unclaimed for the share


def start_team(n_shares: int) -> Team:
    counters = np.zeros((n_shares + 2) * _SPACING, dtype=np.int64)
    return Team(n_shares, counters[_SPACING:], counters[2 * _SPACING :])


@compiled
def claim_task(team: Team, phase: int, own_share: int) -> int:
    """A share to run `phase` on, or `NO_TASK` once the phase has ended for all."""
    if team.n_shares == 1:
        return own_share
    if _advance(team.next_phases + own_share * _SPACING, phase):
        return own_share
    goal = (phase + 1) * team.n_shares
    for _ in range(_PATIENCE):
        if _read(team.n_finished) >= goal:
            return NO_TASK
        _pause()
    for share in range(team.n_shares):
        counter = team.next_phases + share * _SPACING
        if _read(counter) == phase and _advance(counter, phase):
            return share
    while _read(team.n_finished) < goal:
        _yield_core()
    return NO_TASK


@compiled
def next_task(team: Team, phase: int, own_share: int) -> int:
    """End the task in hand, which publishes what it wrote, and claim another."""
    if team.n_shares == 1:
        return NO_TASK
    _increment(team.n_finished)
    return claim_task(team, phase, own_share)


@intrinsic
def _increment(typer: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.void(counter), emit


@intrinsic
def _read(typer: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", align=8)

    return types.int64(counter), emit


@intrinsic
def _advance(typer: Any, counter: Any, expected: Any) -> Any:
    """Add 1 to the counter if it holds `expected`, and say whether it did."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        following = builder.add(args[1], args[1].type(1))
        return builder.extract_value(builder.cmpxchg(*args, following, "acq_rel", "acquire"), 1)

    return types.boolean(counter, types.int64), emit


@intrinsic
def _pause(typer: Any) -> Any:
    """Leave the core to its other hardware thread for a moment."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if builder.module.triple.startswith("x86"):
            _call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def _yield_core(typer: Any) -> Any:
    """Let the operating system run another thread."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        _call(builder, name, ir.IntType(32))

    return types.void(), emit


def _call(builder: Any, name: str, result: Any) -> None:
    prototype = ir.FunctionType(result, [])
    builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), [])
