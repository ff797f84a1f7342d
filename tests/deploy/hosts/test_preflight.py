"""What is wrong with the hosts is said at once, and before anything starts."""

import importlib.metadata
import os
import re
import subprocess
import sys
import venv

import numpy as np
import pytest

from pscluster import __version__
from tests.deploy.hosts.conftest import copy_data
from tests.harness import Process, command, small_job
from tests.testbed.network import Network


def refused(run):
    run.wait(2)
    assert "Traceback" not in run.output and not run.out.exists()
    return run.output


def test_every_hosts_problems_are_reported_at_once(tmp_path, started):
    for name in ("bare", "old"):
        venv.create(tmp_path / name, symlinks=True)
    (next((tmp_path / "old").glob("lib/*/site-packages")) / "pscluster.py").write_text(
        "__version__ = '0.0.1'"
    )
    with Network(tmp_path / "net", hosts=8) as network:
        job, hosts = small_job(network.private / "job"), network.hosts
        for host in hosts[5:]:
            copy_data(job, host.folder / "job")
        np.save(hosts[7].folder / "job" / "y.npy", np.zeros(101, np.int64))
        hosts[0].stop_sshd()
        file = network.hosts_file(
            "host1",
            "host2 python=/no/such/python",
            f"host3 python={tmp_path}/bare/bin/python",
            f"host4 python={tmp_path}/old",
            "host5",
            "host6 gpus=63",
            "host7 addr=10.77.0.200",
            "host8",
        )
        started.append(network.launch(job, tmp_path / "run", "--hosts", file, cwd=tmp_path))
        output = refused(started[0])
        network.assert_clean()
    for number, problem in enumerate(
        [
            "unreachable: .*Connection refused.*`ssh host1 true`",
            "no Python 3.11 or newer: python=/no/such/python does not run",
            ".*bare/bin/python has no pscluster; add --install",
            f".* has pscluster 0.0.1, and this is {__version__}",
            r".*job.yaml:\d+: data.train.inputs: there is no .*x.npy.*`data=DIR`",
            "there is no GPU 63: host6",
            r"addr=10.77.0.200 is not an address of host7; .*10.77.0.7 \(eth0\)",
            "data.train has other values than on host6",
        ],
        1,
    ):
        assert re.search(rf"host{number} \({file}:{number}\): {problem}", output), output


def test_a_bare_number_above_the_hosts_cores_is_refused_as_ambiguous(network):
    network.hosts[1].stop_sshd()
    file = network.hosts_file("host1:255", "host2 80", "host3 slots=255")
    words = [*network.switch.prefix, *command("devices"), "--hosts", file, "--ssh", network.ssh]
    output = Process(words, network.folder).wait(2).output
    assert re.search(rf"host1 \({file}:1\): it has only \d+ cores, so 255 is ambiguous.*`slots=255`", output)
    assert re.search(rf"host2 \({file}:2\): unreachable.*write `port=80`", output)
    assert "2 of 3 hosts" in output


def test_without_zookeeper_the_message_says_how_to_get_one(launch_on, tmp_path):
    run = launch_on(["host1 workers=0", "localhost"], "digits", env={"ZOOKEEPER_HOME": str(tmp_path)})
    assert re.search("needs ZooKeeper.*apt-get install zookeeper.*--zookeeper", refused(run))


@pytest.mark.slow
def test_hosts_own_data_must_be_of_one_kind(network, launch_on):
    job = small_job(network.private / "job", data={"local": True})
    for host in network.hosts:
        copy_data(job, host.folder / "job")
    np.save(network.hosts[1].folder / "job" / "x.npy", np.zeros((101, 5), np.float32))
    assert "its samples have the shape [5], and host1's [96]" in refused(launch_on(["host1", "host2"], job))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["digits", "--hosts", "absent.txt"], "cannot read the hosts file absent.txt"),
        (["digits", "--hosts", "bad.txt"], "bad.txt:2: '-oProxyCommand=id' is not a host"),
        (["digits", "--ssh", "ssh"], "--ssh needs --hosts"),
        (["digits", "--install"], "--install needs --hosts"),
        (["digits", "--hosts", "good.txt", "--ssh", "./absent"], "cannot run './absent'"),
        (["digits", "--hosts", "good.txt", "--set", "cluster.env=[A=1]"], "only a variable's name"),
        (["digits", "--stop", "."], "--stop takes only"),
        (["--stop", "."], "not a run's folder"),
        (["digits", "--attach", "."], "--attach takes only"),
        (["--attach", "."], "not a run's folder"),
        ([], "name a job"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, ps_launch, arguments, message):
    (tmp_path / "bad.txt").write_text("localhost\n-oProxyCommand=id\n")
    (tmp_path / "good.txt").write_text("node1\n")
    assert message in ps_launch(*arguments)
    assert not (tmp_path / "runs").exists()


def test_a_dry_run_contacts_no_host(check, tmp_path):
    (tmp_path / "hosts").write_text("a gpus=0,2\nb:1 servers=0\n")
    job = small_job(tmp_path / "job", cluster={"gpus": "auto"})
    (job.parent / "x.npy").unlink()
    run = check(job, "--hosts", "hosts", "--ssh", "sh -c 'touch contacted'", "--dry-run", status=0)
    rows = [line.split() for line in run.output.splitlines()[-4:]]
    assert rows == [
        ["server-0", "a", "cpu"],
        ["worker-0", "a", "cuda:0"],
        ["worker-1", "a", "cuda:2"],
        ["worker-2", "b", "auto"],
    ]
    assert "were not checked" in run.output
    assert not (tmp_path / "contacted").exists() and not run.out.exists()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_install_sets_up_a_host_that_has_only_python(network, launch_on, tmp_path):
    """The wheels are fetched here, since a host in a namespace reaches no index."""
    needs = [need for need in importlib.metadata.requires("pscluster") if "extra ==" not in need]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "-d", tmp_path / "wheels", *needs], check=True
    )
    host, python = network.hosts[0], os.path.realpath(sys.executable)
    host.hide(sys.prefix)
    lines = [f"host1 python={python}"]
    assert "add --install" in refused(launch_on(lines, "digits"))

    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "wheels"), "PIP_CONFIG_FILE": os.devnull}
    options = {"env": env, "train__steps": 50}
    failed = launch_on(
        lines, "digits", "--install", cluster__env="[PIP_NO_INDEX, PIP_CONFIG_FILE]", **options
    )
    assert re.search("--install failed: .*No matching distribution.*cluster.env", failed.wait(2, 300).output)

    run = launch_on(lines, "digits", "--install", cluster__env=f"[{', '.join(env)}]", **options).wait(0, 900)
    assert run.result["metrics"]["test_accuracy"] > 0.9
    scripts = f"{network.private}/home/.cache/pscluster/host-host1-*/bin"
    assert host.shell(f"{scripts}/ps-launch --version") == f"pscluster {__version__}\n"
    assert "installing" not in launch_on(["host1"], "digits", "--install", **options).wait().output
    network.assert_clean()
