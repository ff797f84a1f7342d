"""A checkout that belongs to an ordinary user, and `docker compose` in it."""

import json
import os
import secrets
import shutil
import subprocess
import sys

from tests.conftest import ROOT
from tests.harness import Process, Run, wait_until

UID, GID = 4321, 8765
"""Neither is known to the image."""
BUILD_SECONDS = 900
_FETCH = (
    "import json; from pscluster.deploy.status.client import fetch_status; "
    "print(json.dumps(fetch_status('http://127.0.0.1:8080', 2)))"
)


def give_to_user(folder):
    """Closed to everybody else, as a home often is."""
    for path in (folder, *folder.rglob("*")):
        os.chown(path, UID, GID, follow_symlinks=False)
    folder.chmod(0o700)


def copy_checkout(target):
    ignore = shutil.ignore_patterns(".git", ".venv", "runs", "tests", "__pycache__", ".*_cache", ".env")
    shutil.copytree(ROOT, target, symlinks=True, ignore=ignore)


class Up(Run):
    """`docker compose up`. The status is read through the published port."""

    def __init__(self, project, *arguments):
        self._project, self._earlier = project, set(project.runs)
        Process.__init__(self, project.command("up", *arguments), project.folder, project.environment)

    @property
    def out(self):
        (new,) = set(self._project.runs) - self._earlier
        return new

    def status(self):
        done = subprocess.run(
            [*self._project.engine.inside, sys.executable, "-c", _FETCH], capture_output=True
        )
        return None if done.returncode else json.loads(done.stdout)


class Project:
    def __init__(self, engine, folder, started):
        self.engine, self.folder, self._started = engine, folder, started
        self.name = f"test-{secrets.token_hex(4)}"
        self.variables = {}

    @property
    def environment(self):
        access = {"DOCKER_HOST": self.engine.host, "DOCKER_CONFIG": str(self.engine.folder / "config")}
        plain = {"DOCKER_CONTEXT": "", "DOCKER_BUILDKIT": "0", "JOB": "", "ARGS": "", "PORT": ""}
        return {**access, **plain, "COMPOSE_PROJECT_NAME": self.name, **self.variables}

    @property
    def runs(self):
        return sorted((self.folder / "runs").glob("*"))

    def command(self, *arguments):
        return [*self.engine.inside, "docker-compose", *arguments]

    def run(self, *arguments, expected=0):
        self._started.append(Process(self.command(*arguments), self.folder, self.environment))
        return self._started[-1].wait(expected, BUILD_SECONDS).output

    def up(self, *arguments):
        self._started.append(Up(self, *arguments))
        return self._started[-1]

    def containers(self):
        label = {"label": f"com.docker.compose.project={self.name}"}
        found = self.engine.client.containers.list(all=True, filters=label, ignore_removed=True)
        return {container.name.removeprefix(f"{self.name}-"): container for container in found}

    def exit_statuses(self):
        """Once all containers have ended."""
        wait_until(
            lambda: all(c.status != "running" for c in self.containers().values()), "the containers' end"
        )
        return {name: container.attrs["State"]["ExitCode"] for name, container in self.containers().items()}
