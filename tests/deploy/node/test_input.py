"""Bad input to `ps-node`, waits that end, and what a container asks of its first process."""

import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pscluster.common.errors import InputError
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.container.compose import take_turn
from pscluster.deploy.membership.tickets import Ticket, find_secret, read_ticket, write_ticket
from pscluster.deploy.node.access import Listening, by_name, identity
from tests.harness import small_job, wait_until
from tests.testbed.zookeeper import free_port


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("PSCLUSTER_SECRET", raising=False)
    monkeypatch.delenv("PSCLUSTER_ZOOKEEPER", raising=False)
    return tmp_path


def test_bad_commands_name_the_place_and_start_nothing(nodes, tmp_path):
    cases = {
        "'boss' is no role": nodes.start("boss"),
        "--gpu is for a worker, not a server": nodes.start("server", "--gpu", 0),
        "--port is for a coordinator or a server": nodes.start("worker", "--port", 1234),
        "JOB is for a coordinator": nodes.start("worker", "digits"),
        "-- ARGS is for a coordinator": nodes.start("worker", "--", "--lr"),
        "a coordinator needs a job": nodes.start("coordinator"),
        "drop --zookeeper": nodes.start("worker", "--run", tmp_path),
        "--gpu 99": nodes.start("worker", "--gpu", 99),
        "cluster.gpus is for ps-launch": nodes.coordinator("digits", "--set", "cluster.gpus=[0]"),
        "2 workers need at least one server": nodes.coordinator("digits", "--servers", 0),
        "nothing to resume": nodes.coordinator("digits", "--resume"),
    }
    for expected, node in cases.items():
        assert expected in node.wait(2).output
        assert "Traceback" not in node.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("attempt", "expected"),
    [
        (lambda home: by_name(None, None, None), "--zookeeper HOST:PORT"),
        (lambda home: by_name("tcp://a:1", None, None), "--zookeeper: .* no ZooKeeper address"),
        (lambda home: by_name("a:1", "x/../y", None), "--job-name: .* no name"),
        (lambda home: by_name("a:1", None, home / "absent"), "cannot use the secret file"),
        (lambda home: by_name("a:1", None, home / "short"), "fewer than 16"),
        (lambda home: identity("worker", "a b", None), "--name"),
        (lambda home: identity("worker", None, ""), "--host"),
        (lambda home: Listening("0.0.0.0").checked(None), "use --bind"),
        (lambda home: Listening("192.0.2.1").checked(None), "--address: cannot listen"),
        (lambda home: read_ticket(home), "no job is running"),
        (lambda home: read_ticket(home / "absent"), "does not exist"),
        (lambda home: read_ticket(home / "short"), "is no ticket"),
    ],
)
def test_bad_values(home, attempt, expected):
    (home / "short").write_text("abc\n")
    with pytest.raises(InputError, match=expected):
        attempt(home)


def test_members_that_start_together_make_one_secret(home, monkeypatch):
    with ThreadPoolExecutor(8) as pool:
        ((secret, source),) = set(pool.map(find_secret, [None] * 8))
    assert os.listdir(home / "pscluster") == ["secret"]
    monkeypatch.setenv("PSCLUSTER_SECRET", f"{secret}\n")
    assert find_secret(None) == (secret, "$PSCLUSTER_SECRET")
    with pytest.raises(InputError, match="drop one"):
        find_secret(home / source)


def test_a_ticket_is_gone_however_the_job_ends(tmp_path):
    with pytest.raises(KeyboardInterrupt), write_ticket(RunFolder(tmp_path), Ticket("job", "hidden", "a:1")):
        assert read_ticket(tmp_path).secret == "hidden"
        assert "hidden" not in repr(read_ticket(tmp_path))
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)


def test_containers_take_gpus_in_turn(tmp_path):
    assert [take_turn(tmp_path) for _ in range(3)] == [0, 1, 2]


def test_members_refuse_a_model_that_cannot_fit_their_host(nodes, tmp_path):
    layers = [{"type": "dense", "units": units} for units in [40_000] * 200 + [4]]  # 1.3 TB of weights
    run = nodes.coordinator(small_job(tmp_path, model={"layers": layers}))
    worker, server = nodes.worker("w0"), nodes.server("s0")
    assert "even for one sample at a time" in worker.wait(2).output
    assert "give the coordinator more --servers" in server.wait(2).output
    assert not run.until(lambda status: status["waiting_for"])["workers"]


def test_waits_end_with_their_reason(nodes):
    lonely = nodes.start("server", "--start-timeout", 0.5)
    cut_off = nodes.bare("server", "--zookeeper", f"127.0.0.1:{free_port()}", "--start-timeout", 0.5)
    assert "has no coordinator; start `ps-node coordinator`" in lonely.wait(1).output
    assert "does not answer" in cut_off.wait(1).output


def test_as_a_containers_first_process_it_obeys_sigterm(nodes, tmp_path):
    prefix = ["unshare", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a PID namespace")
    run = nodes.coordinator(small_job(tmp_path), "--leave-status", 75, prefix=prefix)
    run.until(lambda status: status["waiting_for"])
    (first,) = wait_until(psutil.Process(run.process.pid).children, "the first process")
    first.send_signal(signal.SIGTERM)
    assert "it was asked to leave" in run.wait(75).output
