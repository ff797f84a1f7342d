"""Checks that the data which a job's hosts have found can train one model."""

from collections.abc import Sequence

import msgspec

from pscluster.common.errors import InputError
from pscluster.common.spec.data import set_key
from pscluster.common.spec.document import dotted
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.load import LoadedJob
from pscluster.deploy.hosts import probe
from pscluster.deploy.hosts.preflight import Survey
from pscluster.worker.data.inspect import DataInfo

_OF_A_HOST = (("model", "weights"), ("model", "plugins"))  # A plugin may import what a host lacks.


def compare_data(job: LoadedJob, surveys: Sequence[Survey]) -> DataInfo | None:
    """Adds each host's problem with its data to its survey. Returns the first sound host's data.

    Raises InputError for a fault of the job's own.
    """
    sound = []
    for survey in surveys:
        if (findings := survey.findings) and findings.problem:
            place = f"{job.origins.place(findings.key)}: {dotted(findings.key)}: " if findings.key else ""
            if findings.key[:1] not in ((), ("data",)) and findings.key[:2] not in _OF_A_HOST:
                raise InputError(findings.problem, key=findings.key)  # The job's own fault, on any host.
            survey.add_problem(place + findings.problem)
        elif findings:
            sound.append((survey, findings))
    infos = [msgspec.json.decode(f.info, type=DataInfo) for _, f in sound if f.info]
    machines: dict[str, probe.Findings] = {}
    for index, (survey, findings) in enumerate(sound):
        first = sound[0][0].entry.label
        if not (job.spec.data and job.spec.data.local):
            problem = _other_copy(findings, sound[0][1], first)
        elif survey.facts and machines.setdefault(survey.facts.machine, findings).tables != findings.tables:
            problem = "another line gives this machine other data; with data.local, list a machine once"
        else:
            problem = _other_kind(infos[index], infos[0], first)
        survey.add_problem(problem)
    return infos[0] if infos else None


def check_local_batch(spec: JobSpec, workers: int) -> None:
    if spec.data and spec.data.local and spec.train.batch < workers:
        raise InputError(
            f"with data.local each of the {workers} workers needs a sample, "
            "or some data would go unused; raise it",
            key=("train", "batch"),
        )


def _other_copy(found: probe.Findings, expected: probe.Findings, host: str) -> str | None:
    """Returns how a host's copy of the shared data differs from the first host's, if it does."""
    for phase, (rows, checksum) in found.tables.items():
        due, due_checksum = expected.tables[phase]
        if (rows, checksum) != (due, due_checksum):
            how = (
                f"{abs(rows - due):,} {'more' if rows > due else 'fewer'} samples"
                if rows != due
                else "other values"
            )
            where = dotted(("data", *set_key(phase)))
            return f"{where} has {how} than on {host}; copy the same files, or set data.local: true"
    return None


def _other_kind(found: DataInfo, expected: DataInfo, host: str) -> str | None:
    """Returns why a host's own data cannot train the same model as the first host's, if it cannot."""
    if found.input_shape != expected.input_shape:
        shapes = list(found.input_shape), list(expected.input_shape)
        return f"its samples have the shape {shapes[0]}, and {host}'s {shapes[1]}; make them alike"
    if found.class_names != expected.class_names:
        return f"its class names differ from {host}'s; list all of them in data.train.classes or `vocabulary`"
    if found.columns != expected.columns:
        return f"its columns differ from {host}'s; name them, in one order, in data.train.columns"
    if found.inputs != expected.inputs:
        return f"its labels or further inputs differ from {host}'s in shape or type; make them alike"
    return None
