"""The `cluster` block and the `gpu` list as the `cluster` and `sync` sections."""

from typing import Any

from pscluster.common.protocol.modes import MODES
from pscluster.worker.compat.singa.checks import SingaDraft
from pscluster.worker.proto.text import Block


class Topology:
    """Turns SINGA's groups into our workers, servers and mode.

    SINGA counts steps and batches for each worker group, and we count them for the whole job.
    """

    def __init__(self, job: Block, draft: SingaDraft) -> None:
        self._job, self._draft, cluster = job, draft, job.cluster
        self.groups, self.group_size, self._copies, self._shards = (
            draft.count(cluster, field, required=False)
            for field in ("nworker_groups", "nworkers_per_group", "nserver_groups", "nservers_per_group")
        )
        if self.groups % self._copies:
            why = f"{self.groups} worker groups cannot be divided evenly among {self._copies} server groups"
            draft.refuse(cluster.place("nserver_groups"), f"{why}; change one of the two")
        self.mode = "local" if self._copies > 1 else "async" if self.groups > 1 else "sync"
        self.stretch = self.groups if MODES[self.mode].hands_out_batches else 1
        """One of SINGA's steps is this many of ours."""
        self.batches = self.groups if MODES[self.mode].has_periods else 1
        """One of our batches is this many of SINGA's."""
        cluster.ignore(
            "nservers_per_procs", "nservers_per_process", "share_memory", "start_port", "poll_time"
        )
        if not cluster.workspace.isprintable():
            draft.refuse(cluster.place("workspace"), "the path holds a control character; write it with /")
        for section in ("cluster", "sync"):
            draft.mark((section,), cluster.place())
        draft.mark(("cluster", "gpus"), job.place("gpu"))

    def sync_section(self) -> dict[str, Any]:
        cluster = self._job.cluster
        if not MODES[self.mode].has_periods:
            cluster.ignore("sync_freq")
            damped = {"mode": "async", "group_size": self.group_size, "scale_rate": False}
            return damped if MODES[self.mode].hands_out_batches else {}
        if self.groups * self.group_size > self._copies:
            self._draft.notice(
                cluster.place("nserver_groups"),
                "between syncs each worker trains its own copy, where SINGA has one for each server group",
            )
        return {
            "mode": "local",
            "period": self._draft.count(cluster, "sync_freq", required=False),
            "outer_lr": self.groups,  # The groups' changes are added up, not averaged.
            "outer_momentum": 0,
            "reset_momentum": False,
        }

    def cluster_section(self) -> dict[str, Any]:
        workers, servers = self.groups * self.group_size, self._copies * self._shards
        section = self._devices(workers)
        # One worker and one server in a process are a worker that updates by itself.
        if self._job.cluster.server_worker_separate or max(workers, servers) > 1:
            section["servers"] = servers
        return section | ({"balance": "off"} if MODES[self.mode].has_periods else {})

    def _devices(self, workers: int) -> dict[str, Any]:
        """Returns the keys that place the workers.

        Each of SINGA's processes gives the listed GPUs to its first workers, and processes that share a host
        take turns.
        """
        job, draft, cluster = self._job, self._draft, self._job.cluster
        spellings = [field for field in ("nworkers_per_procs", "nworkers_per_process") if cluster.has(field)]
        sizes = {draft.count(cluster, field) for field in spellings}
        if len(sizes) > 1:
            why = "`nworkers_per_process` is another spelling of `nworkers_per_procs`; keep one"
            draft.refuse(cluster.place(spellings[1]), why)
        if any(gpu < 0 for gpu in job.gpu):
            draft.refuse(job.place("gpu"), "a `gpu` is numbered from 0; remove the field to use the CPU")
        if not job.gpu:
            return {"gpus": "none"} | ({"workers": workers} if workers > 1 else {})
        size = max(sizes, default=1)
        whole, rest = divmod(workers, size)
        on_gpus = whole * min(len(job.gpu), size) + min(len(job.gpu), rest)
        if len(job.gpu) > on_gpus:
            draft.notice(
                job.place("gpu", on_gpus), "no worker is left for this GPU; raise nworkers_per_group"
            )
        counts = {"workers": on_gpus, "cpu_workers": workers - on_gpus} if workers > 1 else {}
        return {"gpus": job.gpu[:on_gpus], "gpus_optional": True, **counts}
