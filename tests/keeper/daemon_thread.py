"""Runs the keeper's daemon inside the test's own process."""

import threading
from contextlib import contextmanager
from unittest import mock

from rawcuda.keeper.keeperd import endpoint, server, standby
from rawcuda.keeper.keeperd.ranges import REGION, SLOT
from rawcuda.keeper.keeperd.state import Entry, State


@contextmanager
def in_a_thread(path):
    """A daemon in this process, where a test can change what it sees. It has no standby."""
    state = State(path, endpoint.Endpoint.open(path))
    state.settings.linger_seconds = 0.05
    entry = Entry("so that it stays", 1, REGION.start, SLOT, 1, {}, 0)
    state.apply({"change": "add", "entry": entry.as_record()}, [])
    daemon = server.Server(state)
    thread = threading.Thread(target=daemon.run)
    with mock.patch.object(standby.Standby, "fork", return_value=None):
        thread.start()
        try:
            yield daemon
        finally:
            daemon.stop()
            thread.join()
