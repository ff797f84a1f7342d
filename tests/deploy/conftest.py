import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from pscluster.deploy.cli import launch as cli
from pscluster.deploy.launch import main


class Checked(NamedTuple):
    output: str
    out: Path


@pytest.fixture
def ps_launch(tmp_path, monkeypatch, capsys):
    """Runs ps-launch in this process, for a command that must start nothing. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "started", lambda plan: pytest.fail("the job was about to start"))

    def run(*words, status=2):
        monkeypatch.setattr(sys, "argv", ["ps-launch", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = "".join(capsys.readouterr())
        assert ended.value.code == status, output
        return output

    return run


@pytest.fixture
def check(ps_launch, tmp_path):
    """Takes the arguments of `launch`, for a job that is refused or is a dry run. It saves a process."""

    def run(job, *arguments, out=tmp_path / "run", status=2, **overrides):
        sets = [f"--set={key.replace('__', '.')}={value}" for key, value in overrides.items()]
        return Checked(ps_launch(job, "--out", out, *arguments, *sets, status=status), out)

    return run
