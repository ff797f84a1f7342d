"""A Docker engine and a Kubernetes API server of the tests' own, each in a network namespace of its own."""

import contextlib
import os
import secrets
import shutil
import subprocess
from pathlib import Path

from tests.harness import Process, wait_until


def missing(*tools):
    """Why these cannot run here, or None."""
    if absent := [tool for tool in ("ip", "nsenter", "unshare", *tools) if not shutil.which(tool)]:
        return f"needs {', '.join(absent)} on the PATH; docs/containers.md says how to get them"
    return "needs root, to make a network namespace" if os.geteuid() else None


@contextlib.contextmanager
def namespace():
    """Yields the words that run a command in it. `ip netns exec` would hide the cgroups."""
    name = f"pscluster-{secrets.token_hex(4)}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        yield ["nsenter", f"--net=/run/netns/{name}"]
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


@contextlib.contextmanager
def daemon(argv, folder, ready):
    running = Process(argv, folder)
    try:
        wait_until(lambda: running.process.poll() is not None or ready(), lambda: running.output)
        assert running.process.poll() is None, running.output
        yield running
    finally:
        running.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            running.process.wait(30)
        running.kill()


class Engine:
    def __init__(self, folder, inside):
        self.folder, self.inside = Path(folder), inside
        self.host = f"unix://{folder}/docker.sock"
        self.client = None

    @contextlib.contextmanager
    def running(self):
        import docker

        def ready():
            with contextlib.suppress(docker.errors.DockerException):
                self.client = docker.DockerClient(self.host, timeout=300)
            return self.client

        folder = self.folder
        (folder / "daemon.json").write_text("{}")
        # With a /run of its own it finds no other containerd; its exec root and socket lie elsewhere.
        private = ["unshare", "-m", "--propagation", "private", "sh", "-c"]
        private += ['mount -t tmpfs none /run && exec "$@"', "sh"]
        options = [f"--data-root={folder}/data", f"--exec-root={folder}/exec", f"--pidfile={folder}/pid"]
        options += [f"--config-file={folder}/daemon.json", f"--cgroup-parent={folder.name}", "-H", self.host]
        with daemon([*self.inside, *private, "dockerd", *options], folder, ready):
            try:
                yield self
            finally:
                for container in self.client.containers.list(all=True, ignore_removed=True):
                    container.remove(force=True)
                self.client.close()


@contextlib.contextmanager
def api_server(folder, inside):
    """Yields a function that runs kubectl against it."""
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem", "2048"], check=True, capture_output=True)

    def kubectl(*arguments, text=None):
        access = ["--server=https://127.0.0.1:6443", f"--token={token}", f"--cache-dir={folder}/cache"]
        access += [f"--certificate-authority={folder}/apiserver.crt", "--kubeconfig=/dev/null"]
        argv = [*inside, "kubectl", *access, *map(str, arguments)]
        return subprocess.run(argv, input=text, capture_output=True, text=True, timeout=60)

    options = [
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=https://localhost",
        f"--service-account-key-file={folder}/key.pem",
        f"--service-account-signing-key-file={folder}/key.pem",
        f"--token-auth-file={folder}/tokens.csv",
        f"--cert-dir={folder}",
    ]
    with (
        daemon([*inside, "etcd", f"--data-dir={folder}/etcd"], folder, lambda: True),
        daemon(
            [*inside, "kube-apiserver", *options],
            folder,
            lambda: not kubectl("get", "--raw=/readyz").returncode,
        ),
    ):
        yield kubectl
