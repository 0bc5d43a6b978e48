import json
import sys

import rawcuda
from tests.support import only_cpu, only_linux, python


def findings(printed):
    return {check["name"]: check for check in json.loads(printed)["checks"]}


@only_linux
def test_a_healthy_machine(cu, command, keeper_path):
    status, printed, _ = command("doctor", "--json")
    checks = findings(printed)
    assert (status, list(checks)) == (0, ["driver", "devices", "launch", "ptx", "keeper"])
    assert cu.driver.location in checks["driver"]["finding"]
    assert rawcuda.Device().name in checks["devices"]["finding"]
    assert f"PTX up to version {cu.version[0] - 4}." in checks["ptx"]["finding"]
    assert not keeper_path.exists()


def test_the_launch_path_is_reported(command, monkeypatch):
    monkeypatch.setenv("RAWCUDA_ACCELERATOR", "0")
    expected = "Python, because RAWCUDA_ACCELERATOR=0"
    assert f"launch path  {expected}\n" in command("doctor", "--driver", "cpu")[1]
    assert json.loads(command("doctor", "--driver", "cpu", "--json")[1])["launch_path"] == expected


def test_no_gpu_has_a_remedy():
    done = python("-m", "rawcuda", "doctor", RAWCUDA_DRIVER="", CUDA_VISIBLE_DEVICES="")
    *_, failure, remedy = done.stdout.splitlines()
    assert (done.returncode, done.stderr, failure.split()[0], remedy.split()[0]) == (
        1,
        "",
        "FAILED",
        "Remedy:",
    )


@only_linux
@only_cpu
def test_each_check_can_fail(cu, command, keeper_path, monkeypatch):
    keeper_path.parent.chmod(0o755)
    status, printed, _ = command("doctor", "--json")
    assert (status, [name for name, check in findings(printed).items() if check["remedy"]]) == (1, ["keeper"])
    assert "must be private" in findings(printed)["keeper"]["finding"]
    monkeypatch.setattr(rawcuda.Kernel, "launch", lambda *_, **__: None)
    assert "gave wrong results" in findings(command("doctor", "--json")[1])["launch"]["finding"]


@only_cpu
def test_having_no_keeper_is_no_failure_on_windows(cu, command, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    status, printed, _ = command("doctor", "--json")
    monkeypatch.undo()
    assert status == 0
    assert "the keeper works only on Linux" in findings(printed)["keeper"]["finding"]
