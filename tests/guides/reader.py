"""Follows a page of docs/guides as its reader would, block by block, on hosts of the testbed.

| Block | What the reader does |
|---|---|
| `python`, whose first line is `# NAME` | Saves it under that name |
| `sh` | Types it into a shell on the first host, in a folder that has `examples/` |
| `text` | Expects these lines from the commands before it. Any number may differ, and `...` is any text |
"""

import contextlib
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

from pscluster.deploy.status.client import fetch_status
from tests.conftest import ROOT
from tests.harness import Process, wait_until

GUIDES = ROOT / "docs" / "guides"
PATIENCE = 900
BOTH_HAVE = "HF_* OMP_*"
"""The variables that the hosts share, as if each had them in its profile."""
NUMBER = r"\d+(?:[.,:]\d+)*"


def shows(output, quoted):
    """Whether the output has each of the quoted lines, in their order. All white space is alike."""
    lines = [r"\s+".join(map(re.escape, line.split())) for line in quoted.strip().splitlines()]
    pattern = re.sub(r"\d+(?:(?:\\\.|[,:])\d+)*", lambda _: NUMBER, "(?s:.*?)".join(lines))
    return bool(re.search(pattern.replace(re.escape("..."), ".*?"), output))


class Reader:
    """Owns the blocks that are still to be followed. `folder` is where a test finds the reader's files."""

    def __init__(self, page, network, started):
        text = (GUIDES / page).read_text()
        self.blocks = re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
        self.network, self._started, self._machine = network, started, network.hosts[0]
        self.folder = self._machine.folder / "home" / "pscluster"
        shutil.copytree(ROOT / "examples", self.folder / "examples")
        ssh = network.folder / "bin" / "ssh"
        ssh.parent.mkdir()
        client = f"{network.ssh} -o 'SendEnv={BOTH_HAVE}'"
        ssh.write_text(f'#!/bin/sh\nPATH="{os.environ["PATH"]}" exec {client} "$@"\n')
        ssh.chmod(0o755)
        self.env = {
            "PATH": os.pathsep.join([str(ssh.parent), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(network.private / "home"),
            "TMPDIR": str(network.private / "tmp"),
        }

    def shell(self, commands):
        """Starts these commands in the reader's folder."""
        argv = [*self._machine.prefix, "bash", "-ec", f"cd ~/pscluster\n{commands}"]
        self._started.append(Process(argv, self.network.folder, self.env))
        return self._started[-1]

    def finish(self, process):
        """Returns the output of commands that must succeed. They may leave a detached job."""
        wait_until(lambda: process.process.poll() is not None, lambda: process.output, PATIENCE)
        print(process.output)
        assert process.process.returncode == 0, process.output
        return process.output

    def follow(self, meanwhile=lambda: None):
        """Saves any files, runs the next commands, checks what is quoted, and returns their output."""
        kind, text = self.blocks.pop(0)
        if kind == "python":
            (self.folder / text.splitlines()[0].removeprefix("# ")).write_text(text)
            return self.follow(meanwhile)
        assert kind == "sh", text
        print(text)
        # This is all that differs from the page: a busy test machine takes long over a script's imports.
        process = self.shell(text.replace(" --out ", f" --set cluster.start_timeout={PATIENCE} --out "))
        meanwhile()
        output = self.finish(process)
        if self.blocks and self.blocks[0][0] == "text":
            quoted = self.blocks.pop(0)[1]
            assert shows(output, quoted), f"the guide quotes\n{quoted}\nbut the output is\n{output}"
        return output

    def until(self, run, condition):
        """The first status of the running job in the folder `run` for which `condition` holds."""
        folder = self.folder / run

        def logs():
            return "\n".join(log.read_text() for log in folder.glob("logs/*"))

        def check():
            time.sleep(0.2)  # Each request takes time from the job.
            assert self._machine.processes(), logs()
            with contextlib.suppress(OSError):
                status = self._machine.call(fetch_status, (folder / "status_url").read_text().strip(), 5)
                return status["state"] == "running" and condition(status) and status

        return wait_until(check, logs, PATIENCE)

    def until_event(self, run, pattern, steps=10):
        """Returns the run's first event whose text has `pattern`, once more steps have followed it."""

        def find():
            lines = (self.folder / run / "events.jsonl").read_text().split("\n")[:-1]
            return next(
                (event for event in map(json.loads, lines) if re.search(pattern, event["text"])), None
            )

        start = self.until(run, lambda _: find())["step"]
        self.until(run, lambda status: status["step"] >= start + steps)
        return find()
