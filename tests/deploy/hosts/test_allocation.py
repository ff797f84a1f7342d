"""The nodes and the steps that follow from Slurm's variables, as its versions 22.05 and 24.11 set them."""

import os

import pytest

from pscluster.common.errors import InputError
from pscluster.deploy.hosts import preflight, slurm

JOBS = """JobId=7 HetJobId=7 HetJobOffset=0 JobName=interactive
     Nodes=n1 CPU_IDs=0-3 Mem=1 GRES=gpu:a100:4(IDX:0-3)
     Nodes=n2 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)

JobId=78 HetJobId=7 HetJobOffset=1 JobName=interactive
     Nodes=n[2-3] CPU_IDs=1-2 Mem=1 GRES=gpu:2(IDX:1-2)
"""


@pytest.fixture
def version():
    return "24.11.5"


@pytest.fixture
def nodes(monkeypatch, tmp_path, version):
    """`nodes(NAME=...)` returns the hosts of an allocation that has these SLURM_ variables, on node n1."""
    (tmp_path / "scontrol").write_text(
        f"#!/bin/sh\n[ $1 = --version ] && echo slurm {version} || echo '{JOBS}'\n"
    )
    (tmp_path / "scontrol").chmod(0o755)

    def find(file=None, **variables):
        own = {f"SLURM_{name}": value for name, value in {"JOB_ID": "7", **variables}.items()}
        monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "SLURMD_NODENAME": "n1", **own})
        return preflight.find_hosts(file, None)

    yield find
    slurm._scontrol.cache_clear()


def steps(entries):
    """Returns, for each host, the options of its step that choose a group and GPUs."""
    commands = {entry.label: slurm.route_to(entry, {}).command for entry in entries}
    chosen = ("--het-group", "--gpus", "--gres")
    return {label: " ".join(w for w in words if w.startswith(chosen)) for label, words in commands.items()}


@pytest.mark.parametrize(
    ("version", "request_", "option"),
    [
        ("22.05.8", {"GPUS_PER_TASK": "1"}, "--gpus"),
        ("24.11.5", {"TRES_PER_TASK": "gres/gpu=1", "TRES_BIND": "gres/gpu:per_task:1"}, "--gpus-per-node"),
    ],
)
def test_a_step_gets_the_gpus_of_all_tasks_on_its_node(nodes, request_, option):
    entries = nodes(JOB_NODELIST="n[1-2]", **request_)
    assert steps(entries) == {"n1": f"{option}=4", "n2": f"{option}=1"}
    assert not {f"SLURM_{name}" for name in request_} & slurm.route_to(entries[0], {}).env.keys()


def test_every_group_of_a_heterogeneous_job_counts(nodes):
    first = {"JOB_NODELIST": "n[1-2]", "JOB_ID": "7", "GPUS_PER_NODE": "1"}
    second = {"JOB_NODELIST": "n[2-3]", "JOB_ID": "78", "GPUS": "4"}
    variables = {f"{k}_HET_GROUP_{n}": v for n, group in enumerate((first, second)) for k, v in group.items()}
    assert steps(nodes(JOB_NODELIST="n[1-2]", **variables)) == {
        "n1": "--het-group=0",
        "n2": "--het-group=0",
        "n2+1": "--het-group=1 --gpus-per-node=2",
        "n3": "--het-group=1 --gpus-per-node=2",
    }


def test_only_the_task_with_the_terminal_may_launch(nodes, tmp_path):
    shell = {"JOB_NODELIST": "n[1-2]", "STEP_NUM_TASKS": "2", "PTY_PORT": "40000"}
    assert len(nodes(**shell, PROCID="0")) == 2
    alone = shell | {"JOB_NODELIST": "n1"}
    assert nodes(**alone, STEP_GPUS="0,1,2,3") == []
    assert steps(nodes(**alone, STEP_GPUS="0")) == {"n1": "--gpus-per-node=4"}
    for file, variables in (
        (None, shell | {"PROCID": "1"}),
        (None, {"JOB_NODELIST": "n1", "STEP_NUM_TASKS": "4"}),
        (tmp_path / "hosts", {"JOB_NODELIST": "n1", "STEP_NUM_TASKS": "4"}),
    ):
        with pytest.raises(InputError, match="run it without srun"):
            nodes(file, **variables)
