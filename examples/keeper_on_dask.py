"""Loads a model once on each node of a dask.distributed cluster, across tasks and worker restarts.

A keeper serves one machine, so every task calls `load`. The first on each node reads the file, others that
come meanwhile wait for it, and later ones read nothing. Here two local sockets stand for two nodes. On a real
cluster, leave `path` out.
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, get_worker
from safetensors.numpy import save_file

import rawcuda

WORKERS, NODES = 4, 2


def embed(token: int, model_file: Path, sockets: list[Path]) -> tuple[float, int]:
    """Return the first number of a token's embedding, and the address of this node's copy of the table."""
    socket = sockets[int(get_worker().name) % NODES]
    with rawcuda.Keeper(rawcuda.shared_context(), path=socket) as keeper:
        keeper.load("model", model_file)
        with keeper.get("model", read_only=True) as model:
            table = model["embedding.weight"]
            return float(table[token, 0].download()), table.address


def on_each_worker(client: Client, model_file: Path, sockets: list[Path]) -> list[tuple[float, int]]:
    workers = client.scheduler_info()["workers"]
    tasks = [client.submit(embed, 12, model_file, sockets, workers=[name], pure=False) for name in workers]
    return list(client.gather(tasks))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,  # The keepers end when this is removed.
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",  # Even with None, Dask wants port 8787.
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        model_file = Path(folder, "model.safetensors")
        table = np.arange(1000 * 64, dtype=np.float32).reshape(1000, 64)
        save_file({"embedding.weight": table, "head.bias": np.zeros(1000, np.float32)}, model_file)
        sockets = [Path(folder, f"node-{node}") for node in range(NODES)]
        before = on_each_worker(client, model_file, sockets)
        client.restart()
        after = on_each_worker(client, model_file, sockets)

    # Every load gets a new address, so there are as many addresses as there were loads.
    values, addresses = zip(*before, *after, strict=True)
    assert (set(values), len(set(addresses))) == ({table[12, 0]}, NODES)
    print(f"each node uploaded once, for {len(values)} tasks and a restart of every worker")
