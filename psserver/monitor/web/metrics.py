"""A status in Prometheus's text format. A value that is unknown has no sample."""

from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pscluster.common.errors import EXIT_STATUS, encodable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
STATES = ("starting", "running", "recovering", "stopping", *EXIT_STATUS)

# Each row is a metric's name, the field of the status that it shows, and its help.
_JOB = [
    ("step", "step", "Steps done."),
    ("steps", "steps", "Steps that the job is to take."),
    ("may_go_on", "may_go_on", "1 if those steps and the time left are only of the script's present loop."),
    ("view", "view", "The number of the present view."),
    ("replicas", "replicas", "Copies of the chunk that has the fewest."),
    ("checkpoint_step", "checkpoint_step", "The step of the newest checkpoint."),
    ("elapsed_seconds", "seconds", "Time that the run has taken, with the parts before a resume."),
    ("remaining_seconds", "seconds_left", "Time left at the recent speed."),
    ("samples_per_second", "samples_per_second", "Throughput of all workers."),
    ("refused_total", "refused", "Messages and connections that were refused."),
]
_WORKER = [
    ("step", "step", "The step that the worker is at."),
    ("share", "share", "The worker's samples of a batch."),
    ("samples_per_second", "samples_per_second", "The worker's throughput."),
    ("step_seconds", "step_seconds", "Time that a step takes by the clock."),
    ("compute_seconds", "compute_seconds", "Time spent computing in a step."),
    ("wait_seconds", "wait_seconds", "Time spent waiting in a step."),
]
_CLOCK = "The parts of the worker's recent wall clock, which add up to 1."
_SERVER = [
    ("load_ratio", "load", "The part of its time in which the server is busy."),
    ("held_bytes", "bytes_held", "Parameters and optimiser state on the server."),
    ("received_bytes_total", "bytes_received", "What the server has received."),
    ("sent_bytes_total", "bytes_sent", "What the server has sent."),
]
_TABLE = [
    ("rows", "rows", "The rows that an embedding table has."),
    ("held_bytes", "bytes", "Every copy of its rows, with their index and optimiser state."),
]


class _Snapshot(Collector):
    """Presents one status to Prometheus's client library."""

    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def _family(
        self, name: str, words: str, labels: list[str], samples: Iterable[tuple[list[str], float | None]]
    ) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"pscluster_{name}", words, labels=["name", *labels])
        for values, value in samples:
            if value is not None:
                family.add_metric([*map(encodable, [self._status["name"], *values])], value)
        return family

    def collect(self) -> Iterator[Metric]:
        status = self._status
        about = [status["job_id"], status["version"]]
        yield self._family("info", "Which job this is.", ["job_id", "version"], [(about, 1)])
        states = [([state], state == status["state"]) for state in STATES]
        yield self._family("state", "1 for the state that the job is in.", ["state"], states)
        for name, field, words in _JOB:
            yield self._family(name, words, [], [([], status[field])])
        figures = [([k], float("nan") if v is None else v) for k, v in status["metrics"].items()]
        yield self._family("metric", "The newest loss and test results.", ["metric"], figures)
        for role, rows in (("worker", _WORKER), ("server", _SERVER)):
            # For a moment, a restarted member is listed beside the one it replaces. A series is unique.
            ordered = sorted(status[f"{role}s"], key=lambda member: member["state"] not in ("lost", "left"))
            members = {(member["id"], member["host"]): member for member in ordered}
            up = [([*key], member["state"] not in ("lost", "left")) for key, member in members.items()]
            yield self._family(f"{role}_up", f"0 if the {role} is lost or has left.", [role, "host"], up)
            for name, field, words in rows:
                samples = [([*key], member[field]) for key, member in members.items()]
                yield self._family(f"{role}_{name}", words, [role, "host"], samples)
            if role == "worker":
                clocks = {key: member["clock"] for key, member in members.items() if member["clock"]}
                samples = [([*key, part], size) for key, own in clocks.items() for part, size in own.items()]
                yield self._family("worker_clock_ratio", _CLOCK, [role, "host", "part"], samples)
        if not status.get("tables"):
            return
        for name, field, words in _TABLE:
            samples = [([table["name"]], table[field]) for table in status["tables"]]
            yield self._family(f"table_{name}", words, ["table"], samples)


def exposition(status: dict[str, Any]) -> bytes:
    return generate_latest(_Snapshot(status))
