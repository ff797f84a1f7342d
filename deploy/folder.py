"""Taking a run's folder for a job: a new one, or the one to resume. Nothing in it is ever overwritten."""

import contextlib
import fcntl
import itertools
import os
import time
from pathlib import Path

from pscluster.common.checkpoint import newest_sound
from pscluster.common.errors import InputError
from pscluster.common.runfolder import RunFolder, write_atomically
from pscluster.common.spec.load import LoadedJob
from pscluster.common.spec.text import is_utf8
from pscluster.common.tensors import Model

RUNS = Path("runs")


def choose_folder(job: LoadedJob, out: Path | None, resume: bool) -> RunFolder:
    """Only looks. Raises InputError if the folder cannot be used as asked."""
    folder = _find_folder(job, out, resume)
    if not is_utf8(folder.path):  # The members get the path in messages, which hold only UTF-8.
        cure = "rename the folder whose name has the `?`" + ("" if resume else ", or choose another --out")
        raise InputError(f"{folder.path} cannot be the run's folder, since the path is not UTF-8; {cure}")
    return folder


def _find_folder(job: LoadedJob, out: Path | None, resume: bool) -> RunFolder:
    if resume:
        own = job.path.parent if RunFolder(job.path.parent).logs.is_dir() else None
        earlier = sorted(RUNS.glob(f"{job.spec.slug}-{'[0-9]' * 8}-[0-9]*"))
        path = out or own or (earlier[-1] if earlier else None)
        if path is None:
            raise InputError(
                f"--resume found no earlier run of {job.spec.slug} in {RUNS}/; name its folder with --out"
            )
        if not (RunFolder(path).job.is_file() and RunFolder(path).logs.is_dir()):
            raise InputError(
                f"{path} is not a run's folder, so there is nothing to resume; drop --resume to start"
            )
        return RunFolder(path.absolute())
    if out is None:
        stem = f"{job.spec.slug}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return RunFolder(next(RUNS / name for name in names if not (RUNS / name).exists()).absolute())
    try:
        if os.path.lexists(out) and any(path.name != "lost+found" for path in out.iterdir()):
            cure = ", or add --resume to go on with that run" if RunFolder(out).logs.is_dir() else ""
            raise InputError(f"{out} already exists and is not empty; choose another --out{cure}")
    except OSError as error:
        raise InputError(
            f"{out} cannot be the run's folder: {error.strerror}; choose another --out"
        ) from None
    return RunFolder(out.absolute())


def check_resumable(folder: RunFolder, model: Model | None) -> list[str]:
    """Raises InputError if the newest sound checkpoint is of another model. Returns notices."""
    corrupt: list[str] = []
    checkpoint = newest_sound(folder.checkpoints, lambda path, fault: corrupt.append(f"{path}: {fault}"))
    if checkpoint is None:
        if corrupt:
            raise InputError(
                f"no checkpoint is sound: {'; '.join(corrupt)}. Remove them to start from step 0"
            )
        if folder.model.exists():
            raise InputError(
                f"{folder.path} has a model but no checkpoint, and starting again would replace it; "
                f"start a new run with --set model.weights={folder.model}"
            )
        return [f"{folder.path} has no checkpoint, so the job starts from step 0"]
    checkpoint.close()
    if model:
        checkpoint.check_fits(model)
    return []


class FolderTaken(InputError):
    """Another job came first."""


def open_folder(folder: RunFolder, job: LoadedJob, resume: bool) -> int:
    """Makes the folder ready, and returns a descriptor that keeps other jobs out until it is closed."""
    try:
        with contextlib.suppress(FileExistsError):  # A dangling link is no rival; the next line fails on it.
            folder.path.mkdir(parents=True)
        folder.logs.mkdir(exist_ok=resume)
        lock = os.open(folder.logs / ".lock", os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o666)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        write_atomically(folder.job, job.dump())
        for stale in (folder.result, folder.status_url, folder.last_status):
            stale.unlink(missing_ok=True)
    except (BlockingIOError, FileExistsError):
        raise FolderTaken(
            f"another job is running in {folder.path}; stop it, or choose another --out"
        ) from None
    except OSError as error:
        raise InputError(f"cannot write to {folder.path}: {error.strerror}; choose another --out") from None
    return lock
