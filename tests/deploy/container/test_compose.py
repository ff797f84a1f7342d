"""compose.yaml on a real Docker engine."""

import signal

import psutil
import pytest
import yaml

from tests.deploy.container import daemons
from tests.deploy.container.project import BUILD_SECONDS, GID, UID, Project, copy_checkout, give_to_user
from tests.harness import ENDLESS, assert_close, small_job, wait_until
from tests.oracle import oracle

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * BUILD_SECONDS)]

MEMBERS = ("coordinator-1", "server-1", "server-2", "worker-1", "worker-2")
ALL_WELL = dict.fromkeys(("prepare-1", "zookeeper-1", *MEMBERS), 0)


@pytest.fixture
def project(request, tmp_path, started):
    if reason := daemons.missing("docker-compose"):
        pytest.skip(reason)
    made = Project(request.getfixturevalue("engine"), tmp_path / "checkout", started)
    copy_checkout(made.folder)
    give_to_user(made.folder)
    yield made
    made.run("down", "--volumes", "--timeout=0")


def test_up_trains_digits_and_ends_and_does_so_again(project):
    first = project.up().wait(0, BUILD_SECONDS)
    print(first.output[first.output.rindex("Attaching to") :])
    assert project.exit_statuses() == ALL_WELL
    assert first.result["metrics"]["test_accuracy"] > 0.95
    assert project.engine.client.images.get("pscluster").attrs["Config"]["User"] == "10001:10001"
    paths = [project.folder / "runs", first.out, *first.out.rglob("*")]
    assert {(path.stat().st_uid, path.stat().st_gid) for path in paths} == {(UID, GID)}
    files, weights = {path: path.read_bytes() for path in paths if path.is_file()}, first.weights

    second = project.up().wait(0)
    assert project.exit_statuses() == ALL_WELL
    assert second.result["state"] == "finished"
    assert second.weights.keys() == weights.keys()
    assert {path: path.read_bytes() for path in files} == files

    volume = project.engine.client.volumes.get(f"{project.name}_state").attrs["Mountpoint"]
    with open(f"{volume}/.config/pscluster/secret") as file:
        secret = file.read().strip()
    shown = [first.output, project.run("config"), *(str(c.attrs) for c in project.containers().values())]
    assert not any(secret in text for text in [*shown, *map(str, files.values())])


def test_another_job_is_scaled_stopped_and_resumed(project, tmp_path):
    cluster = {"balance": "off"}  # On a busy machine, balancing would leave so small a model to one worker.
    job = small_job(
        tmp_path / "elsewhere", train={"steps": ENDLESS}, optimizer={"lr": 0.0002}, cluster=cluster
    )
    give_to_user(job.parent)
    project.variables["JOB"] = str(job)
    project.run("build")
    up = project.up()
    up.until_steps()
    before = project.containers()
    assert before["coordinator-1"].ports["8080/tcp"] == [{"HostIp": "127.0.0.1", "HostPort": "8080"}]
    for name in (*MEMBERS, "zookeeper-1"):
        first = psutil.Process(before[name].attrs["State"]["Pid"])
        assert not any(0 in process.uids() for process in (first, *first.children(recursive=True)))

    project.run("up", "--detach", "--scale", "worker=3")
    up.until(lambda status: sum(bool(w["share"]) for w in status["workers"]) == 3, "a third worker trains")
    up.until_steps()
    project.run("up", "--detach", "--scale", "worker=2")
    wait_until(lambda: up.events("left"), "a worker to leave")
    assert [event["why"] for event in up.events("left")] == ["it asked to leave"]
    up.until_steps()
    assert {c.id for c in project.containers().values()} == {c.id for c in before.values()}

    up.process.send_signal(signal.SIGINT)
    assert project.exit_statuses()["coordinator-1"] == 130
    up.process.wait(60)
    print(up.output)
    out, step = up.out, up.result["steps"]
    assert (out / "checkpoints" / f"step-{step:08d}").is_dir()

    project.variables["ARGS"] = f"--resume --set train.steps={step + 20}"
    project.up().wait(0)
    assert project.exit_statuses() == ALL_WELL
    assert project.runs == [out]
    assert_close(up.weights, oracle(job, step + 20))


def test_a_bad_job_starts_nothing(project):
    small_job(project.folder / "mine", train={"batsh": 3})
    project.variables["JOB"] = "mine/job.yaml"
    output = project.run("up", expected=1)
    assert "job.yaml:" in output
    assert "batsh" in output
    assert "Traceback" not in output
    assert {c.status for name, c in project.containers().items() if name != "prepare-1"} == {"created"}


def test_the_gpu_file_changes_only_the_workers(project):
    plain = yaml.safe_load(project.run("config"))["services"]
    gpu = yaml.safe_load(project.run("-f", "compose.yaml", "-f", "compose.gpu.yaml", "config"))["services"]
    assert {name for name in plain if plain[name] != gpu[name]} == {"worker"}
    assert gpu["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert gpu["worker"]["build"]["args"] == {"EXTRAS": "cuda12"}
