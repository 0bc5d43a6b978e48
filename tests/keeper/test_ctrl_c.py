"""Ctrl-C comes at each point of the client in turn. It may leak a hold, but later calls must be right."""

import contextlib
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from tests.support import AT_FULL_SIZE, ctrl_c_can_land, only_cpu, only_linux

library = pytest.importorskip("safetensors.numpy")

pytestmark = [
    only_linux,
    only_cpu,
    # Python can only print a Ctrl-C that lands in a finalizer, and one can land between open() and `with`.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]

CLIENT = str(Path(rawcuda.__file__).with_name("keeper"))


def interruptions(action, step=1):
    """Run the action again and again, with Ctrl-C at the next call or return in the client each time.

    With `step`, only one in so many of those points is used. This yields after each run, while the
    traceback is still alive, as it would be in a notebook.
    """
    seen = set()

    def interrupt(frame, event, argument):
        file = frame.f_code.co_filename
        is_helper = file == socket.__file__ or (
            file == contextlib.__file__ and frame.f_back.f_code.co_filename.startswith(CLIENT)
        )
        if ctrl_c_can_land(event, argument) and (is_helper or file.startswith(CLIENT)):
            point = event, *[(each.f_code, each.f_lasti) for each in (frame, frame.f_back)]
            if point not in seen:
                seen.add(point)
                if len(seen) % step == 0:
                    raise KeyboardInterrupt

    while True:
        sys.setprofile(interrupt)
        try:
            action()
        except KeyboardInterrupt as error:
            yield error  # Python has removed the profile function, because it raised.
        else:
            if sys.getprofile():  # Otherwise a finalizer has swallowed the interruption.
                return
        finally:
            sys.setprofile(None)


def test_connecting_and_disconnecting(ctx, keeper_path):
    def use():
        with rawcuda.Keeper(ctx) as keeper:
            return keeper.names()

    def use_anew():
        # An interruption may leak a use of the connection, which then would never be closed again.
        rawcuda.keeper.connection._shared_connections.pop(keeper_path, None)
        use()

    use()
    assert {tuple(use()) for _ in interruptions(use_anew)} == {()}


def test_loading_offloading_and_getting(keeper, tmp_path):
    path, saved, names = tmp_path / "in.safetensors", tmp_path / "out.safetensors", ["0"]
    library.save_file({"x": np.int32([1])}, path)

    def use():
        keeper.load(names[-1], path)
        keeper.offload(names[-1])
        keeper.get(names[-1]).close()

    for _ in interruptions(use, 1 if AT_FULL_SIZE else 9):
        name = names[-1]
        loader = threading.Thread(target=keeper.load, args=(name, path), daemon=True)
        loader.start()
        loader.join(30)
        assert not loader.is_alive(), "the name is still locked"
        with contextlib.suppress(rawcuda.KeeperError):  # A leaked hold prevents this.
            keeper.offload(name)
        with keeper.get(name) as model:
            model["x"].write([2])
        keeper.save(name, saved)
        assert library.load_file(saved)["x"] == 2, "the write went to memory that is no longer the entry's"
        keeper.drop(name)
        names.append(str(len(names)))
    assert len(names) > 40
