"""A job made of `ps-node` processes."""

import secrets
from pathlib import Path

from tests.harness import Process, Run, command, wait_until


class Node(Run):
    """Any `ps-node`. What reads the run's folder works for one that was given `out`."""

    def __init__(self, arguments, cwd, env=None, out=None, prefix=()):
        self.out = Path(out) if out else None
        Process.__init__(self, [*prefix, *command("node"), *arguments], cwd, env)

    def says(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, lambda: self.output)
        assert text in self.output, self.output
        return self


class Nodes:
    """The members share a job name of their own, and the default secret of a home in `folder`."""

    def __init__(self, folder, zookeeper, started):
        self.folder, self.zookeeper, self._started = Path(folder), zookeeper, started
        self.job_name = f"job-{secrets.token_hex(4)}"
        self.secret_file = self.folder / "config" / "pscluster" / "secret"

    def bare(self, *arguments, env=None, **options):
        env = {"XDG_CONFIG_HOME": str(self.folder / "config"), **(env or {})}
        self._started.append(Node(arguments, self.folder, env, **options))
        return self._started[-1]

    def start(self, role, *arguments, **options):
        return self.bare(
            role, "--zookeeper", self.zookeeper, "--job-name", self.job_name, *arguments, **options
        )

    def coordinator(self, job, *arguments, out="run", **options):
        return self.start(
            "coordinator", job, "--out", self.folder / out, *arguments, out=self.folder / out, **options
        )

    def server(self, name, *arguments, **options):
        return self.start("server", "--name", name, *arguments, **options)

    def worker(self, name, *arguments, **options):
        return self.start("worker", "--name", name, "--threads", 1, *arguments, **options)
