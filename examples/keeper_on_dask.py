"""One copy on each node of a dask.distributed cluster, across tasks and worker restarts.

A keeper serves one machine, so tasks pass a name, and the first on each node uploads. Here two local sockets
stand for two nodes. On a real cluster, leave `path` out.
"""

import contextlib
import logging
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, get_worker

import rawcuda

NAME, WORKERS, NODES = "table, version 1", 4, 2


def resident_table(path: Path) -> tuple[rawcuda.Buffer, bool]:
    """The node's copy, and whether this call uploaded it."""
    keeper, uploaded = rawcuda.Keeper(rawcuda.shared_context(), path=path), False
    if NAME not in keeper:
        with contextlib.suppress(rawcuda.NameTakenError):  # another worker on this node was quicker
            keeper.put(NAME, np.arange(1_000_000) ** 2)
            uploaded = True
    return keeper.get(NAME, read_only=True), uploaded


def look_up(index: int, sockets: list[Path]) -> tuple[int, int, bool]:
    table, uploaded = resident_table(sockets[int(get_worker().name) % NODES])
    with table:
        return int(table[index].download()), table.address, uploaded


def on_each_worker(client: Client, sockets: list[Path]) -> list[tuple[int, int, bool]]:
    workers = client.scheduler_info()["workers"]
    return list(
        client.gather([client.submit(look_up, 12, sockets, workers=[w], pure=False) for w in workers])
    )


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,  # the daemons end with it
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",  # even with None, Dask wants port 8787
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        sockets = [Path(folder, f"node-{node}") for node in range(NODES)]
        before = on_each_worker(client, sockets)
        client.restart()
        after = on_each_worker(client, sockets)

    values, addresses, uploads = zip(*before, *after, strict=True)
    assert (set(values), len(set(addresses)), sum(uploads)) == ({144}, NODES, NODES)
    print(f"each node uploaded once, for {len(values)} tasks and a restart of every worker")
