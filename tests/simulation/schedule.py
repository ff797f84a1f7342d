"""What a seed stands for: the shape of a job, and the faults that befall it."""

from typing import NamedTuple

from msgspec.structs import replace

from pscluster.common.model.tensors import Sync
from pscluster.common.protocol import messages as m

IN_A_STEP = (m.Push, m.Values, m.Values, m.Forward, m.Confirm, m.Norm, m.Part, m.Stored, m.Evaluated)
IN_ASYNC = (*IN_A_STEP, m.Offer, m.Apply, m.Applied)
WITH_TABLES = (m.Lookup, m.Rows, m.PushRows, m.ForwardRows, m.ConfirmRows, m.SaveRows, m.RowsSaved)
IN_A_CHANGE = (m.Prepare, m.Holding, m.Restore, m.Fetch, m.Part, m.Restored, m.Activate, m.Pull)

KINDS = {
    "crash_worker": 3,
    "crash_server": 4,
    "crash_coordinator": 3,
    "lose_host": 1,
    "depose": 2,
    "suspect": 3,
    "freeze": 3,
    "break_connection": 4,
    "lose_message": 1,
    "partition": 2,
    "registry_outage": 1,
    "join": 3,
    "leave": 3,
    "fill_disk": 1,
}
LAST_KINDS = ("lasting_partition", "interrupt")


class Fault(NamedTuple):
    """It comes just after the next `trigger` is sent, once a worker has reached `step`."""

    kind: str
    step: int
    trigger: type


class Schedule(NamedTuple):
    one_at_a_time: bool
    """Each fault waits until the one before is over and every chunk has two copies again."""
    workers: int
    servers: int
    replicas: int
    hosts: int
    uneven: bool
    """Shares follow the workers' trial passes, so one may get nothing, or train alone."""
    standby: bool
    shared_memory: bool
    chunks: int
    window: int
    steps: int
    clip_norm: float | None
    checkpoint_every: int
    step_seconds: float
    disk_seconds: float
    bad_steps: frozenset[int]
    faults: tuple[Fault, ...]
    sync: Sync
    """With a period, `steps`, `bad_steps` and the faults' steps count periods."""
    buckets: int = 0
    """Of the embedding tables. With 0 the model has none."""
    update: str = ""
    """Where the optimiser runs, if workers have state of their own."""
    frozen: str = ""
    """Whether the model has frozen tensors, and whether the workers start with the "same" or "other" ones."""
    planned_steps: int = 0
    """Where the script's first loop ends, if another follows it."""
    thaw_step: int = 0
    drift_step: int = 0
    switches: tuple[tuple[int, Sync], ...] = ()
    """From each of these steps on, the coordinator wants another setting, as under `auto`."""
    outer_momentum: float = 0.0
    checkpoint_seconds: float = 0.0

    @property
    def settings(self):
        return (self.sync, *(sync for _, sync in self.switches))

    @property
    def overlaps(self):
        return any(sync.mode == "overlap" for sync in self.settings)


def draw_sync(rng):
    mode, codec = rng.choice(("sync", "sync", "async", "local")), rng.choice(("none", "none", "bf16"))
    sync = Sync(mode, codec, exact_steps=rng.choice((0, 0, 2)) if codec != "none" else 0)
    if mode == "async":
        bound, size, scaled = rng.choice((None, None, 0, 1)), rng.choice((1, 1, 2)), rng.random() < 0.5
        return replace(sync, staleness=bound, group_size=size, scale_rate=scaled)
    return replace(sync, period=rng.choice((2, 3))) if mode == "local" else sync


def draw(rng):
    one_at_a_time = rng.random() < 0.3
    servers = rng.choice((2, 2, 3) if one_at_a_time else (0, 1, 1, 2, 2, 2, 2, 3, 3, 3))
    workers = rng.choice((1, 2, 2, 2, 3)) if servers else 1
    sync = draw_sync(rng) if servers else Sync()
    steps = rng.randint(3, 6)
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=rng.randint(1, 2 if one_at_a_time else 4))
    if kinds.count("lose_message") > 2:  # A job gives up after a few stalls in a row.
        kinds = kinds[:2]
    last = rng.choice((*LAST_KINDS, *[None] * 8))
    if last == "interrupt" or (last and servers and workers + servers > 2):
        kinds.append(last)
    faults, step = [], -1
    for kind in kinds:
        overlaps = bool(faults) and not one_at_a_time and rng.random() < 0.6
        if not overlaps:
            step = rng.randint(max(step, 0 if one_at_a_time else -1), steps - one_at_a_time)
        usual = IN_ASYNC if sync.mode == "async" else IN_A_STEP
        faults.append(Fault(kind, step, rng.choice(IN_A_CHANGE if overlaps or step < 0 else usual)))
    bad = rng.sample(range(steps), rng.randint(1, 2)) if rng.random() < 0.12 and last != "interrupt" else ()
    return Schedule(
        one_at_a_time,
        workers,
        servers,
        replicas=rng.choice((2, 2, 3) if one_at_a_time else (1, 2, 2, 3)),
        hosts=rng.choice((1, 2, 3, 8)),
        uneven=not one_at_a_time and rng.random() < 0.3,
        standby=rng.random() < 0.3,
        shared_memory=rng.random() < 0.5,
        chunks=rng.choice((2, 3, 3, 4, 6) if servers < 3 else (2, 3, 4)),
        window=rng.choice((1, 1, 4)),
        steps=steps,
        clip_norm=rng.choice((None, None, 25.0)),
        checkpoint_every=rng.choice((0, 1, 2, 2, 3)),
        step_seconds=rng.choice((0.003, 0.05, 0.4)),
        disk_seconds=rng.choice((0.001, 0.001, 0.03)),
        bad_steps=frozenset(bad),
        faults=tuple(faults),
        sync=sync,
    )


def add_tables(rng, schedule):
    """Half of the faults then wait for a message about rows, and half of the interrupts are a full memory."""
    faults = []
    for kind, step, trigger in schedule.faults:
        own = (m.FetchRows, m.RowPart) if trigger in IN_A_CHANGE else WITH_TABLES
        kind = rng.choice((kind, "fill_memory")) if kind == "interrupt" else kind
        faults.append(Fault(kind, step, rng.choice((trigger, rng.choice(own)))))
    sync = replace(schedule.sync, mode="sync", period=1) if schedule.sync.mode == "local" else schedule.sync
    return schedule._replace(faults=tuple(faults), sync=sync, buckets=rng.choice((2, 4, 7)))


def add_state(rng, schedule, overlap):
    """Workers get state of their own, and half of the faults wait for a message about that."""
    update, steps = "workers" if overlap else rng.choice(("workers", "workers", "servers")), schedule.steps
    faults = []
    for kind, step, trigger in schedule.faults:
        own = (m.AskState, m.HoldsState, m.Read, m.Block) if trigger in IN_A_CHANGE else (m.Offered, m.Block)
        faults.append(Fault(kind, step, rng.choice((trigger, rng.choice(own)))))
    if schedule.one_at_a_time:  # A single failure must not take every worker.
        schedule = schedule._replace(workers=max(schedule.workers, 2), hosts=max(schedule.hosts, 3))
        if update == "workers":  # The servers then need no second copy.
            schedule = schedule._replace(replicas=rng.choice((1, schedule.replicas)))
    sync = Sync(codec=schedule.sync.codec, exact_steps=schedule.sync.exact_steps * (update == "workers"))
    return schedule._replace(
        faults=tuple(faults),
        sync=sync,
        update=update,
        clip_norm=schedule.clip_norm if update == "servers" else None,
        frozen=rng.choice(("", "same", "other")),
        planned_steps=rng.choice((0, rng.randrange(1, steps))),
        thaw_step=rng.choice((0, 0, rng.randrange(1, steps))) if update == "workers" else 0,
        drift_step=rng.choice((0, 0, rng.randrange(1, steps))),
    )


def draw_setting(rng, mode):
    codec = rng.choice(("none", "none", "bf16", "int8"))
    if mode == "sync":
        return Sync(codec=codec)
    return Sync(
        mode, codec, stride=rng.choice((1, 2, 3, 4, 6)), staleness=rng.choice((None, 0, 2, 6, 30, 30))
    )


def add_overlap(rng, schedule):
    """The job gets steps enough for several rounds. Half of these jobs change their setting on the way."""
    stretch, switching = rng.choice((2, 3, 5)), rng.random() < 0.5
    steps = schedule.steps * stretch
    faults = tuple(
        Fault(kind, step * stretch, rng.choice(IN_A_STEP) if trigger in IN_ASYNC else trigger)
        for kind, step, trigger in schedule.faults
    )
    modes = rng.sample(("overlap", "overlap", "sync", "sync"), 3) if switching else ["overlap"]
    moments = sorted(rng.choice((rng.randrange(steps), rng.choice(faults).step)) for _ in modes[1:])
    first, *later = (draw_setting(rng, mode) for mode in modes)
    return schedule._replace(
        servers=max(schedule.servers, 1),
        steps=steps,
        faults=faults,
        sync=replace(first, exact_steps=schedule.sync.exact_steps * stretch * (first.codec != "none")),
        switches=tuple(zip(moments, later, strict=True)),
        outer_momentum=rng.choice((0.0, 0.0, 0.5)),
        step_seconds=rng.choice((0.003, 0.03, 0.1)),
        checkpoint_every=rng.choice((0, 2, 3, 7)),
        checkpoint_seconds=0.05 * (schedule.window > 1),
        bad_steps=frozenset(() if switching else schedule.bad_steps),
        planned_steps=schedule.planned_steps * stretch,
        thaw_step=schedule.thaw_step * stretch,
    )


def schedule_of(rng, *, tables=False, state=False, overlap=False):
    schedule = add_tables(rng, draw(rng)) if tables else draw(rng)
    schedule = add_state(rng, schedule, overlap) if state else schedule
    return add_overlap(rng, schedule) if overlap else schedule
