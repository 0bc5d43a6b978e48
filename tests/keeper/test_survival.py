"""Any one of the keeper's processes can be killed or replaced, and nothing is lost."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import rawcuda
from rawcuda.cli import main
from rawcuda.keeper.connection import Connection
from rawcuda.keeper.keeperd import paths
from tests.keeper import kills
from tests.keeper.support import descriptor_count, entries, keeper_processes, kill, processes_of, states
from tests.support import ROOT, eventually, in_child, is_running, needs_program, only_cpu, only_linux, refused

pytestmark = only_linux

ONE = np.int32([1])

# This is the daemon, except that it kills itself at the moment that the file SOCKET.trap names, if there is
# one. A moment is "before" or "after", and then the kind of change, the op of a request, or "go_ahead".
TRAPPED_DAEMON = """
import contextlib, os, pathlib, signal, sys
from keeperd import __main__, handover, standby, wire
trap, last_op = pathlib.Path(sys.argv[1] + ".trap"), None

def reach(moment):
    with contextlib.suppress(FileNotFoundError):  # Another process may remove the file at any time.
        if trap.read_text() == moment:
            trap.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

def watch(module, name, describe):
    def watched(*arguments, real=getattr(module, name), **options):
        reach(f"before {describe(*arguments)}")
        result = real(*arguments, **options)
        reach(f"after {describe(*arguments)}")
        return result
    setattr(module, name, watched)

def receive(*arguments, real=wire.receive, **options):
    global last_op
    last_op = (message := real(*arguments, **options)).get("op")
    return message

def describe_message(_channel, message, *_descriptors):
    return "go_ahead" if "go_ahead" in message else message.get("change", f"reply {last_op}")

wire.receive = receive
watch(wire, "send", describe_message)
watch(handover, "confirm", lambda _: "confirm")
watch(standby.Standby, "fork", lambda _: "fork")
__main__.main()
"""


def start_trapped(path, *options):
    command = [sys.executable, "-S", "-c", TRAPPED_DAEMON, path, *options]
    return subprocess.run(command, cwd=ROOT / "rawcuda" / "keeper", capture_output=True, text=True)


@pytest.fixture
def trap(ctx, keeper_path):
    assert start_trapped(keeper_path).returncode == 0
    return keeper_path.with_suffix(".trap")


def test_kills_at_random_moments(cu, keeper_path, on_gpu):
    counts, recoveries = kills.run(keeper_path, kills=200 if on_gpu else 40, clients=2, seed=1)
    assert counts["kills of the daemon"] + counts["kills of the standby"] == len(recoveries)
    assert min(counts["kills of the daemon"], counts["kills of the standby"], counts["put"]) > 0


@pytest.mark.parametrize("victim", [0, 1], ids=["daemon", "standby"])
def test_entries_holds_and_unfinished_puts_outlive_a_kill(keeper, keeper_path, victim):
    keeper.put("kept", ONE)
    keeper.put("dropped", ONE + 1)
    keeper.put("offloaded", {"a": ONE + 2})
    held = keeper.get("dropped")
    keeper.drop("dropped")
    keeper.offload("offloaded")
    with keeper.create("filling", 1, np.int32) as draft:
        before = [entry | {"age_seconds": 0} for entry in entries(keeper)]
        for _ in range(3):
            kill(processes_of(keeper)[victim])
        assert [entry | {"age_seconds": 0} for entry in entries(keeper)] == before
        draft.fill(4)
    values = [keeper.get("kept"), held, keeper.get("offloaded")["a"], keeper.get("filling")]
    assert [buffer.download()[0] for buffer in values] == [1, 2, 3, 4]
    assert keeper_processes(keeper_path) == sorted(processes_of(keeper))


CHANGES = ["join", "hello", "add", "publish", "hold", "release", "move", "drop", "refusal", "leave"]
REPLIES = [f"reply {op}" for op in ("hello", "reserve", "publish", "get", "describe", "move", "drop", "list")]


@only_cpu
@pytest.mark.parametrize("when", ["before", "after"])
def test_each_request_is_carried_out_once_wherever_the_daemon_is_killed(ctx, trap, keeper_path, when):
    keeper = rawcuda.Keeper(ctx)
    keeper.put("anchor", ONE)
    for number, step in enumerate([*CHANGES, *REPLIES]):
        trap.write_text(f"{when} {step}")
        with closing(Connection(keeper_path, may_start=False)) as visitor:
            assert visitor.describe("anchor")["nbytes"] == 4
        keeper.put("x", ONE * number)
        with refused(rawcuda.NameTakenError, "kept already"):
            keeper.put("x", ONE)
        keeper.offload("x")
        with keeper.get("x") as kept:
            keeper.drop("x")
            assert states(keeper) == [("anchor", "kept", 0), ("x", "dropped", 1)]
            assert kept.download() == number
        assert states(keeper) == [("anchor", "kept", 0)]
        assert not trap.exists(), step
    keeper.offload("anchor")  # This would be refused if a kill had left a range locked.


@only_cpu
def test_a_listing_shows_each_name_once_across_a_kill(ctx, trap, monkeypatch):
    keeper, names = rawcuda.Keeper(ctx), sorted(f"{number}{'😀' * 250}" for number in range(50))
    for name in names:
        keeper.put(name, ONE)
    real_ask, pages = Connection.ask, []

    def ask(connection, op, **fields):
        if op == "list" and len(pages) == 1:
            for name in names:
                keeper.put(name, ONE, replace=True)
            trap.write_text("before reply list")
        pages.extend([op] * (op == "list"))
        return real_ask(connection, op, **fields)

    monkeypatch.setattr(Connection, "ask", ask)
    assert [entry["name"] for entry in entries(keeper)] == names
    assert not trap.exists()


@only_cpu
def test_the_standby_knows_of_files_that_were_restored(keeper, keeper_path):
    keeper.put("x", ONE)
    keeper_path.unlink()
    keeper_path.with_suffix(".lock").unlink()
    eventually(keeper_path.is_socket)
    inode = keeper_path.stat().st_ino
    kill(processes_of(keeper)[0])
    with closing(Connection(keeper_path, may_start=False)) as newcomer:
        assert (newcomer.describe("x")["nbytes"], keeper_path.stat().st_ino) == (4, inode)


@only_cpu
def test_the_standby_lets_go_of_what_is_dropped_and_kills_leak_nothing(keeper):
    def counts():
        keeper.put("x", ONE)  # The standby has finished starting once it has acknowledged this.
        keeper.drop("x")
        return [descriptor_count(process) for process in processes_of(keeper)]

    before = counts()
    for number in range(10):
        keeper.put("y", {"a": ONE}, replace=True)
        kill(processes_of(keeper)[number % 2])
    keeper.drop("y")
    eventually(lambda: counts() == before)


@only_cpu
@pytest.mark.parametrize("how", ["command", "signal"])
def test_stopping_ends_both_processes(keeper, keeper_path, how):
    keeper.put("x", ONE)
    kill(processes_of(keeper)[0])
    daemon, standby = processes_of(keeper)
    if how == "command":
        assert main(["keep", "stop", "--force"]) == 0
        assert not is_running(standby)
    else:
        os.kill(daemon, signal.SIGTERM)
    eventually(lambda: keeper_processes(keeper_path) == [])
    with refused(rawcuda.KeeperError, "was stopped"):
        keeper.names()


def test_a_restart_keeps_entries_holds_and_settings(ctx, keeper_path, monkeypatch, capsys):
    monkeypatch.setenv("RAWCUDA_KEEPER_QUOTA", str(1 << 30))
    keeper = rawcuda.Keeper(ctx)
    monkeypatch.delenv("RAWCUDA_KEEPER_QUOTA")
    for name, value in {"array": ONE, "tree": [ONE + 1], "mapping": {"a": ONE + 2}}.items():
        keeper.put(name, value)
    keeper.offload("mapping")
    held, old = keeper.get("array"), processes_of(keeper)
    with keeper.create("filling", 1, np.int32) as draft:
        before = [entry | {"age_seconds": 0} for entry in entries(keeper)]
        assert main(["keep", "restart"]) == 0
        assert [entry | {"age_seconds": 0} for entry in entries(keeper)] == before
        draft.fill(4)
    new = processes_of(keeper)
    assert capsys.readouterr().out == f"the keeper's daemon is now process {new[0]}, with 3 entries\n"
    assert not set(old) & set(new)
    eventually(lambda: keeper_processes(keeper_path) == sorted(new))
    kill(new[0])
    values = [held, keeper.get("tree")[0], keeper.get("mapping")["a"], keeper.get("filling")]
    assert [buffer.download()[0] for buffer in values] == [1, 2, 3, 4]
    with refused(rawcuda.KeeperError, "quota of 1,073,741,824"), keeper.create("x", 1 << 30, np.uint8):
        pass


@only_cpu
@pytest.mark.parametrize(
    "moment",
    [
        *(
            f"{when} {step}"
            for when in ("before", "after")
            for step in ("handover", "end", "retire", "go_ahead")
        ),
        *("after reply hello", "after settings", "before fork", "before confirm", "after confirm"),
    ],
)
def test_a_kill_during_a_restart_leaves_one_keeper_with_everything(ctx, trap, keeper_path, moment):
    keeper = rawcuda.Keeper(ctx)
    keeper.put("x", ONE)
    held = keeper.get("x")
    trap.write_text(moment)
    done = start_trapped(keeper_path, "--replace")
    eventually(lambda: not trap.exists())
    assert "Traceback" not in done.stderr
    eventually(lambda: keeper_processes(keeper_path) == sorted(processes_of(keeper)))
    kill(processes_of(keeper)[0])
    assert (states(keeper), held.download()) == ([("x", "kept", 1)], 1)
    held.close()
    assert keeper.get("x").download() == 1


@only_cpu
def test_a_restart_that_cannot_start_changes_nothing(keeper, monkeypatch, capsys):
    keeper.put("x", ONE)
    before = processes_of(keeper)
    monkeypatch.setenv("RAWCUDA_KEEPER_QUOTA", "lots")
    assert main(["keep", "restart"]) == 1
    assert "RAWCUDA_KEEPER_QUOTA takes a whole number" in capsys.readouterr().err
    assert (processes_of(keeper), keeper.names()) == (before, ["x"])


@only_cpu
def test_another_user_is_kept_out_after_a_kill_and_a_restart(keeper, keeper_path):
    if os.geteuid():
        pytest.skip("needs root, to act as another user")
    keeper.put("x", ONE)
    kill(processes_of(keeper)[0])
    assert main(["keep", "restart"]) == 0
    printed = in_child(f"""
        from rawcuda.keeper.keeperd import wire
        os.setuid(65534)
        with pytest.raises(PermissionError):
            wire.Channel().connect({str(keeper_path)!r})
        (channel := wire.Channel()).connect({paths.abstract_address(keeper_path)!r})
        print(wire.receive(channel, descriptors := []), descriptors)
    """)
    assert printed == "{'error': 'forbidden', 'message': 'this keeper belongs to another user'} []\n"


def test_a_restart_starts_a_keeper_if_there_is_none(keeper_path, capsys):
    assert main(["keep", "restart"]) == 0
    assert capsys.readouterr().out.endswith("with 0 entries\n")
    assert len(keeper_processes(keeper_path)) == 2


@needs_program("systemd-analyze")
def test_the_systemd_unit_is_valid(tmp_path):
    unit = (ROOT / "examples" / "rawcuda-keeper.service").read_text()
    assert "%h/.local/bin/rawcuda" in unit
    (copy := tmp_path / "rawcuda-keeper.service").write_text(
        unit.replace("%h/.local/bin/rawcuda", shutil.which("true"))
    )
    done = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
    assert (done.returncode, copy.name in done.stderr) == (0, False), done.stderr
