"""Finds the races that a spin lock would hide, because threads happened to take it in a harmless order."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.checks.races.kinds import DEVICE_SCOPE
from rawcuda.cpu.executor.checks.races.messages import Messages
from rawcuda.cpu.memory import Lanes

_EMPTY, _INDEPENDENT, _DEPENDENT = range(3)


class Locks:
    """The lock that each thread of a batch holds: the last location that it changed with an `atom.cas`.

    Two rules make the order of the critical sections irrelevant:

    - A store in a critical section needs an acquire before it, even in the thread that came first.
    - A critical section that depends on no other could have come first. So it orders nothing after it.
    """

    def __init__(self, messages: Messages, thread_count: int) -> None:
        self._messages = messages
        self._location = np.zeros(thread_count, np.int64)
        self._free_value = np.zeros(thread_count, np.int64)
        self._acquired_scope = np.zeros(thread_count, np.int64)
        self._section = np.zeros(thread_count, np.int8)
        self._learnt_before = np.zeros(thread_count, np.int64)

    def take(self, lanes: Lanes, locations: Lanes, old_values: Lanes, scope: int) -> None:
        """Note an `atom.cas` that succeeded, which is itself an acquire of `scope`."""
        self._location[lanes], self._free_value[lanes] = locations, old_values
        self._acquired_scope[lanes], self._section[lanes] = scope, _EMPTY
        self._learnt_before[lanes] = self._messages.learnt_apart_from(lanes, locations)

    def write(self, lanes: Lanes, locations: Lanes, values: Lanes | None) -> None:
        """Note strong writes. One that puts back the value that an `atom.cas` replaced is an unlock."""
        is_own = self._location[lanes] == locations
        if values is not None:
            unlocking = lanes[is_own & (self._free_value[lanes] == values.astype(np.int64))]
            if len(alone := unlocking[self._section[unlocking] == _INDEPENDENT]):
                self._messages.forget(alone, self._learnt_before[alone], self._acquired_scope[alone])
        self._location[lanes[is_own]] = 0

    def acquire(self, lanes: Lanes, scope: int) -> None:
        self._acquired_scope[lanes] = np.maximum(self._acquired_scope[lanes], scope)

    def note_access(self, lanes: Lanes) -> None:
        self._section[lanes] = np.maximum(self._section[lanes], _INDEPENDENT)

    def note_dependence(self, lanes: Lanes, locations: Lanes = -1) -> None:
        """Note that threads have dealt with others, unless that was through the locks that they hold."""
        self._section[lanes[self._location[lanes] != locations]] = _DEPENDENT

    def lacks_acquire(self, lanes: Lanes) -> Lanes:
        """Return which threads hold a lock, and have not acquired it for the whole device."""
        return (self._location[lanes] != 0) & (self._acquired_scope[lanes] < DEVICE_SCOPE)

    def marks(self, lanes: Lanes) -> Lanes:
        """Return a number for the lock that each thread holds, with its acquire's scope in the low 2 bits."""
        name = self._location[lanes] * 1_000_003 + self._free_value[lanes]
        return (name << 2 | self._acquired_scope[lanes]) * (self._location[lanes] != 0)
