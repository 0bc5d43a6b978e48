"""Finds data races: two accesses to one place, one a write, of which neither happens before the other.

Each access gets a *stamp*, which is one integer with the time in its high bits and the thread in its low
ones. `history` keeps the stamps of earlier accesses beside the memory. For each new one, `detector` fetches
those that `kinds` says it conflicts with, and requires each to be ordered before it in one of two ways:

- `clocks` knows the order that program order and barriers give. It answers for all threads at once.
- `messages` knows the order that fences and atomics give. It records them in the graph of `causality`, which
  `search` follows only for the few stamps that the clocks cannot order.

`phases` adds the order of mbarriers and of clusters' barriers to that graph. `ordering` feeds them all,
and applies two more rules from `locks`. `reports` says what is missing in a race.
`discarded_loads` finds the reads that need no order, because their threads never use the values.
"""
