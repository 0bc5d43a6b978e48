"""Finds uses of the same memory by two streams, or by a stream and the host, with no order between them.

Debug mode runs launches one at a time, so it cannot see such a race happen. It works out which order the
program has asked for, in `timelines`, and compares the `footprint` of each launch and copy with the `history`
of those that it is not ordered after. `stream_races` ties these to the driver's calls.
"""
