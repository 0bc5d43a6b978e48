"""Kills the keeper's processes at random moments while clients use it: `python -m tests.keeper.kills`.

It runs a keeper of its own, in a temporary folder, on the driver that RAWCUDA_DRIVER names. Each client knows
what its entries must hold and where. Any error, wrong byte, moved entry or lost hold ends the run.
"""

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

import rawcuda
from rawcuda.keeper.connection import Connection, listing
from tests.support import eventually, is_running, stop_daemon

NAMES_PER_CLIENT, MAX_HELD = 6, 4


def words_for(seed):
    """Return an array that its first element identifies, so that any process can check it."""
    return np.arange(1 + seed % 20_000, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)


def checked_seed(kept):
    """Check every byte of an entry, and return its seed."""
    parts = [kept] if isinstance(kept, rawcuda.Buffer) else kept.values()
    words = np.concatenate([part.download() for part in parts])
    assert np.array_equal(words, words_for(int(words[0])))
    return int(words[0])


def address_of(kept):
    return (kept if isinstance(kept, rawcuda.Buffer) else kept["head"]).address


class Client:
    """One process that changes its own entries at random, and reads and replaces one that all share."""

    def __init__(self, path, number, seed):
        self.keeper, self.path = rawcuda.Keeper(rawcuda.Context(), path=path), path
        self.random = random.Random(f"{seed} {number}")
        self.names = [f"{number}/{index}" for index in range(NAMES_PER_CLIENT)]
        self.seeds, self.addresses, self.held = {}, {}, []

    def step(self):
        name = self.random.choice(self.names)
        choices = [self.put, self.get, self.hold, self.drop, self.offload, self.share, self.list, self.visit]
        action = self.random.choice(choices) if name in self.seeds else self.put
        action(name)
        return action.__name__

    def put(self, name):
        words = words_for(seed := self.random.getrandbits(60))
        value = words if seed % 2 else {"head": words[:1].copy(), "tail": words[1:]}
        self.keeper.put(name, value, replace=name in self.seeds)
        self.seeds[name] = seed
        self.addresses[name] = self.keeper._connection.describe(name)["address"]

    def get(self, name):
        with self.keeper.get(name) as kept:
            assert (checked_seed(kept), address_of(kept)) == (self.seeds[name], self.addresses[name])

    def hold(self, name):
        self.held.append((self.keeper.get(name), self.seeds[name]))
        if len(self.held) > MAX_HELD:
            kept, seed = self.held.pop(0)
            with kept:
                assert checked_seed(kept) == seed

    def drop(self, name):
        self.keeper.drop(name)
        del self.seeds[name], self.addresses[name]
        assert name not in self.keeper

    def offload(self, name):
        if self.addresses[name] not in self.held_addresses():
            self.keeper.offload(name)

    def share(self, _name):
        self.keeper.put("shared", words_for(self.random.getrandbits(60)), replace=True)
        with self.keeper.get("shared") as kept:
            checked_seed(kept)

    def list(self, _name):
        entries = listing(self.keeper._connection)["entries"]
        kept = [(entry["name"], entry["address"]) for entry in entries if entry["state"] == "kept"]
        assert [pair for pair in kept if pair[0] in self.names] == sorted(self.addresses.items())
        assert {e["address"] for e in entries if os.getpid() in e["holders"]} == self.held_addresses()

    def visit(self, name):
        with closing(Connection(self.path, may_start=False)) as connection:
            assert connection.describe(name)["address"] == self.addresses[name]

    def held_addresses(self):
        return {address_of(kept) for kept, _ in self.held}


def run_client(path, number, seed, ready, stop, results):
    client, counts = Client(path, number, seed), Counter()
    ready.wait()
    while not stop.is_set():
        counts[client.step()] += 1
    for name in client.seeds:
        client.get(name)
    client.list(None)
    results.put(counts)


def kill_one(connection, generator):
    """Kill one of the two processes. Return which, and the seconds until a new pair has answered."""
    connection.greet()
    role = generator.choice(["daemon", "standby"])
    victim = connection.process if role == "daemon" else connection.standby_process
    start = time.monotonic()
    os.kill(victim, signal.SIGKILL)

    def has_recovered():
        connection.greet()
        return victim not in (connection.process, connection.standby_process)

    eventually(has_recovered)
    assert is_running(connection.standby_process)
    return role, time.monotonic() - start


def run(path, kills, clients, seed, seconds=float("inf")):
    """Return the counts of kills and of the clients' operations, and the seconds that each recovery took."""
    spawning, generator = multiprocessing.get_context("spawn"), random.Random(seed)
    ready, stop, results = spawning.Barrier(clients + 1), spawning.Event(), spawning.SimpleQueue()
    workers = [
        spawning.Process(target=run_client, args=(path, number, seed, ready, stop, results), daemon=True)
        for number in range(clients)
    ]
    counts, recoveries = Counter(), []
    with closing(Connection(path, may_start=True)) as connection:
        try:
            for worker in workers:
                worker.start()
            ready.wait(120)
            deadline = time.monotonic() + seconds
            while len(recoveries) < kills and time.monotonic() < deadline:
                time.sleep(generator.uniform(0, 0.03))
                role, recovery = kill_one(connection, generator)
                counts[f"kills of the {role}"] += 1
                recoveries.append(recovery)
                assert all(worker.is_alive() for worker in workers), "a client has failed"
        finally:
            stop.set()
            for worker in workers:
                with suppress(AssertionError):  # It may not have been started.
                    worker.join(60)
        assert [worker.exitcode for worker in workers] == [0] * clients
        for _ in workers:
            counts += results.get()
        # Nothing is left half made, or held by a client that has gone.
        eventually(
            lambda: all(e["state"] == "kept" and not e["holders"] for e in listing(connection)["entries"])
        )
    return counts, recoveries


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop killing after this long")
    with tempfile.TemporaryDirectory() as folder:
        try:
            counts, recoveries = run(Path(folder, "keeper"), **vars(parser.parse_args()))
        finally:
            stop_daemon(Path(folder, "keeper"))
    print(", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items())))
    median, worst = np.median(recoveries) * 1e3, max(recoveries) * 1e3
    print(
        f"{len(recoveries):,} kills lost nothing; recovery took {median:.1f} ms, and {worst:.1f} ms at worst"
    )
    if worst > 1000:
        raise SystemExit("a recovery took more than a second")


if __name__ == "__main__":
    main()
