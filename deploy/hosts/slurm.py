"""Jobs inside a Slurm allocation: its nodes are the hosts, and srun takes the place of ssh."""

import functools
import itertools
import os
import re
import subprocess
from collections.abc import Mapping

from pscluster.common.errors import InputError
from pscluster.common.spec.cluster import MAX_MEMBERS
from pscluster.deploy.hosts.routes import SHELL, HostRoute
from pscluster.deploy.placement.multi_host import HostEntry

NODES = "SLURM_JOB_NODELIST"
_PART = r"(?:[A-Za-z0-9_.-]|\[[0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*\])+"
# srun would read these as requests for each of our one-task steps, which one node may not be able to meet.
_WHOLE_JOB = re.compile(
    r"SLURM_(NTASKS.*|NPROCS|NNODES|GPUS|GPUS_PER_(TASK|SOCKET)|CPUS_PER_(TASK|GPU)|TRES_PER_TASK"
    r"|(CPU|GPU|TRES)_BIND.*|LABELIO)(_(HET|PACK)_GROUP_[0-9]+)?"
)
# Each of these shows that GPUs may have been asked for in another way than per node. Inside a step, as in
# `srun --pty bash`, only the last one does.
_GPU_REQUESTS = ("GPUS", "GPUS_PER_TASK", "GPUS_PER_SOCKET", "NTASKS_PER_GPU", "STEP_GPUS")


def expand(nodes: str, variable: str = NODES) -> list[str]:
    """Returns the names in a list of nodes, or raises InputError.

    For example, `gpu[08-10],login` gives gpu08, gpu09, gpu10 and login.
    """
    fault = InputError(f"${variable} is {nodes[:80]!r}, which is no list of nodes; unset it, or use --hosts")
    if not re.fullmatch(f"{_PART}(?:,{_PART})*", nodes):
        raise fault
    names: list[str] = []
    for pattern in re.findall(_PART, nodes):
        parts = re.split(r"\[(.*?)\]", pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, itertools.islice(itertools.product(*choices), MAX_MEMBERS + 1))
    if not 0 < len(names) <= MAX_MEMBERS or any(name.startswith("-") for name in names):
        raise fault
    return names


def _numbers(spans: str) -> list[str]:
    ends = [(span.partition("-")[0], span.rpartition("-")[2]) for span in spans.split(",")]
    return [
        str(n).zfill(len(low))
        for low, high in ends
        for n in range(int(low), int(high) + 1)[: MAX_MEMBERS + 1]
    ]


def _of_group(variable: str, group: int | None) -> str:
    return variable if group is None else f"{variable}_HET_GROUP_{group}"


def allocation() -> list[HostEntry]:
    """Returns the nodes of the allocation, and of all its groups if it is heterogeneous.

    The list is empty outside an allocation, and if this process has the whole of it at hand already.
    """
    if not os.environ.get("SLURM_JOB_ID"):
        return []
    groups = itertools.takewhile(lambda group: _of_group(NODES, group) in os.environ, itertools.count())
    entries: list[HostEntry] = []
    for group in list[int | None](groups) or [None]:
        variable, earlier = _of_group(NODES, group), {entry.name for entry in entries}
        if nodes := os.environ.get(variable):
            for name in expand(nodes, variable):
                alias = f"{name}+{group}" if name in earlier else None
                entries.append(HostEntry(name, f"${variable}", het_group=group, alias=alias))
    only_here = [entry.name for entry in entries] == [os.environ.get("SLURMD_NODENAME")]
    return [] if only_here and not _other_tasks_have_gpus(entries[0].name) else entries


def _other_tasks_have_gpus(node: str) -> bool:
    """Returns whether the node has allocated GPUs that this task does not see.

    The shell of `srun -n4 --gpus-per-task=1 --pty bash` sees only the first task's GPU.
    """
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1" or "SLURM_STEP_GPUS" not in os.environ:
        return False
    own = os.environ["SLURM_STEP_GPUS"].split(",")
    return _gpus_by_node(os.environ["SLURM_JOB_ID"]).get(node, 0) > len(own)


def refuse_copies() -> None:
    """Raises InputError if srun has started this command in each of several tasks.

    With `--pty`, only the first task has the terminal, so what is typed there runs once.
    """
    typed = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_PROCID", "0") == "0"
    if (tasks := os.environ.get("SLURM_STEP_NUM_TASKS", "1")) != "1" and not typed:
        raise InputError(
            f"srun has started {tasks} copies of this command; run it without srun, which it calls itself"
        )


@functools.cache
def _scontrol(*words: str) -> str:
    """Returns the output of scontrol, or raises InputError."""
    command = ["scontrol", *words]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        raise InputError(
            f"`{' '.join(command)}` fails, so each node's GPUs are unknown; "
            "use sbatch or salloc with --gpus-per-node"
        ) from None


def _gpus_by_node(job: str) -> dict[str, int]:
    output = _scontrol("--details", "show", "job", job)
    # The number of an array or of a heterogeneous job also brings up its other parts.
    details = re.sub(rf"(?ms)^JobId=(?!{re.escape(job)}\s).*?(?=^JobId=|\Z)", "", output)
    return {
        name: sum(map(int, re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)(?=\(|,|$)", resources)))
        for nodes, resources in re.findall(r"^ *Nodes=(\S+) .*GRES=(\S*)", details, re.MULTILINE)
        for name in expand(nodes)
    }


def _gpu_options(entry: HostEntry) -> list[str]:
    """Returns the options of srun that give a step its node's GPUs.

    Without them a step inherits the job's request, which is right for one node only if it was made per node.
    """

    def value(name: str) -> str:
        plain = f"SLURM_{name}"
        return os.environ.get(_of_group(plain, entry.het_group), os.environ.get(plain, ""))

    # Since Slurm 23.11, --gpus-per-task shows only in TRES_PER_TASK.
    if not any(map(value, _GPU_REQUESTS)) and "gpu" not in value("TRES_PER_TASK"):
        return []
    count = _gpus_by_node(value("JOB_ID")).get(entry.name, 0)
    if not count:
        return ["--gres=none"]
    # Where nodes have unequal numbers of GPUs, Slurm 22.05 refuses --gpus-per-node on the larger ones, and
    # 24.11 never starts a step with --gpus on the smaller ones.
    version = [int(number) for number in re.findall(r"\d+", _scontrol("--version"))]
    return [f"--gpus={count}" if version < [23, 11] else f"--gpus-per-node={count}"]


def step_on(entry: HostEntry) -> list[str]:
    """Returns the options of srun that choose this node."""
    group = [] if entry.het_group is None else [f"--het-group={entry.het_group}"]
    return [*group, "--nodes=1", "--ntasks=1", f"--nodelist={entry.name}"]


def route_to(entry: HostEntry, variables: Mapping[str, str]) -> HostRoute:
    """Returns the route through a step of one task that has all the allocated cores and GPUs of that node."""
    step = [*step_on(entry), "--whole", "--overlap", *_gpu_options(entry)]
    streams = ["--mpi=none", "--export=ALL", "--quiet", "--job-name=pscluster"]
    env = {name: value for name, value in os.environ.items() if not _WHOLE_JOB.fullmatch(name)}
    return HostRoute("srun", ["srun", *step, *streams, *SHELL], variables, env)
