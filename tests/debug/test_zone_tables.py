"""The device's copy of the ledger stays right, and is never rebuilt for each change."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rawcuda.debug.mode.kernels.access_map import UNKNOWN, AccessMap
from rawcuda.debug.mode.kernels.zone_tables import MAX_TABLES, ZoneTables
from rawcuda.debug.mode.ledger import Block, Grant, Ledger
from rawcuda.debug.mode.places import here
from rawcuda.spans import Span

BASE = 1 << 30


class HostMemory:
    """Stands in for the device, and counts what is sent to it."""

    def __init__(self):
        self.cu, self.data, self.sent_bytes = self, bytearray(8), 0

    def allocate(self, nbytes):
        self.data += bytes(nbytes)
        return len(self.data) - nbytes

    def cuMemcpyHtoDAsync(self, address, data, nbytes, _stream):
        self.data[address : address + nbytes] = data
        self.sent_bytes += nbytes

    def ends_at(self, tables, address):
        """Search as ptx/check.cu does, and return the ends for reads and writes."""
        for start, length in tables:
            for low, high, first, *ends in (
                np.frombuffer(self.data[start : start + 40 * length], np.uint64).reshape(-1, 5).tolist()
            ):
                if low <= address < high:
                    return None if first == UNKNOWN else ends
        return None


def block_at(index):
    return Block(BASE + 8 * index, 8, "", Span(BASE + 8 * index + 2, 4, ""), "device", None, here())


@settings(max_examples=12)
@given(st.lists(st.lists(st.tuples(st.sampled_from("bfg"), st.integers(0, 99)), max_size=60), max_size=8))
def test_the_tables_agree_with_the_ledger(launches):
    ledger, device, grants = Ledger(0), HostMemory(), {}
    zones = ZoneTables(device, ledger)
    for changes in [[("b", index) for index in range(100, 300)], *launches]:
        for change, index in changes:
            block = ledger.block_at(BASE + 8 * index)
            if change == "g" and index in grants:
                ledger.revoke(grants.pop(index))
            elif change == "g":
                ledger.grant(grants.setdefault(index, Grant(BASE + 7 * index, 20, "", index % 2 == 0)))
            elif block:
                ledger.forget(block) if change == "b" else ledger.mark_freed([block], "freed")
            else:
                ledger.add(block_at(index))
        tables = zones.update(0)
        for address in range(BASE, BASE + 820, 13):
            block, around = (
                ledger.block_at(address),
                [grant for grant in grants.values() if grant.holds(address)],
            )
            expected = (
                [not block.freed] * 2
                if block
                else [True, any(g.is_writable for g in around)]
                if around
                else None
            )
            ends, zone = device.ends_at(tables, address), AccessMap(ledger).zone_at(address)
            assert (ends and [end > address - 2 * bool(block) for end in ends]) == expected
            assert ends == (None if zone.start == UNKNOWN else [zone.read_end, zone.write_end])


def test_a_change_before_each_launch_sends_little():
    def sent_bytes(count):
        ledger, device = Ledger(0), HostMemory()
        zones = ZoneTables(device, ledger)
        for index in range(count):
            ledger.add(block_at(2 * index))
            assert len(zones.update(0)) <= MAX_TABLES
        for _ in range(count):
            tables = zones.update(0)
        assert [length for _, length in tables] == [count]
        return device.sent_bytes

    assert sent_bytes(3000) < 20 * sent_bytes(300)
