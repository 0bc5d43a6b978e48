import pytest

from rawcuda.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run a command in a scratch folder, and give its status, output and complaints."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            status = main([*map(str, words)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
