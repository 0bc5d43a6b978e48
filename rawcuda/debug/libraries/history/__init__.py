"""The history of every library's driver calls, which NVIDIA's CUPTI reports.

`cupti` subscribes, and `relay.c` carries each call to a thread of its own, where `calls` decodes it.
`records` keeps the allocations, contexts, handles and launches, and `allocators` the arrays inside those
allocations. `failures` explains a call that failed, and `forks` warns of one that it would not see.
"""
