"""Which workers a view has sum their gradients on the GPU."""

from msgspec.structs import replace

from pscluster.common.model.plan import GRAIN
from pscluster.common.model.tensors import MEAN, TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Stamp
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.sizing import spares_servers
from tests.psserver.coordinator.rig import MODEL, Job, member

NOTES = TensorSpec("notes", (4,), "buffer")
AVERAGED = replace(MODEL, tensors=(*MODEL.tensors, NOTES), rule=MEAN, worker_state=True)


class GpuJob(Job):
    """A name's second letter is its host, and a worker whose name ends with "cpu" cannot be in a pool."""

    def __init__(self, *names, **cluster):
        super().__init__(*names, "sa", model=AVERAGED, **{"sum_on_gpus": True, **cluster})

    def join(self, name):
        self.register(self.registered | {name})
        self.hear(name, m.Hello(member(name, domain=name[1])))
        self.hear(name, m.Ready(self.model, pools=not name.endswith("cpu")) if name[0] == "w" else m.Ready())


def test_a_hosts_only_gpu_is_a_pool_only_if_it_is_the_whole_job():
    job = GpuJob("wa0", "wa1", "wacpu", "wb0")
    assert (job.view.pooled, job.view.is_one_pool) == (("wa0", "wa1"), False)
    job.kill("wa0")
    assert not job.view.pooled
    job.kill("wa1")
    job.kill("wacpu")
    assert (job.view.pooled, job.view.is_one_pool) == (("wb0",), True)
    plan = job.view.plan(AVERAGED, None)
    assert plan.span(plan.chunks[0]).stop > 4 * GRAIN and len(plan.chunks) == 1


def test_a_host_that_cannot_pool_is_named_once_and_leaves_the_others_pools():
    job = GpuJob("wa0", "wa1", "wb0", "wb1")
    assert len(job.view.pooled) == 4 and not job.view.is_one_pool
    for worker in ("wb0", "wb1"):
        job.hear(worker, m.CannotPool(job.view.number, "no peer access"))
        job.restore(Stamp(0, 1))
    assert job.view.pooled == ("wa0", "wa1")
    (warning,) = [own for own in job.effects if isinstance(own, e.Note) and own.kind == "warning"]
    assert "wb0 cannot sum on the GPU (no peer access)" in warning.text


def test_further_servers_are_wanted_only_once_gradients_leave_the_gpus():
    job = GpuJob("wa0", "wa1")
    entries = job.machine.roster.entries.values()
    assert spares_servers(None, entries) and spares_servers(job.view, entries)
    job.hear("wa0", m.CannotPool(job.view.number, "no peer access"))
    assert not spares_servers(job.view, entries)
    for other in ("wacpu", "wb0"):
        assert not spares_servers(None, GpuJob("wa0", other).machine.roster.entries.values())


def test_the_key_switches_pools_off():
    assert not GpuJob("wa0", "wa1", sum_on_gpus=False).view.pooled
