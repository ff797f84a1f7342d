"""Taking a run's folder for a job, and giving it back unchanged if the job comes to nothing."""

import contextlib
import fcntl
import itertools
import os
import shlex
import shutil
import time
from pathlib import Path

from pscluster.common.errors import InputError
from pscluster.common.spec.load import LoadedJob
from pscluster.common.spec.text import is_utf8
from pscluster.common.stored.checkpoint import newest_step
from pscluster.common.stored.runfolder import RunFolder, write_atomically
from pscluster.deploy.status.report import is_report

RUNS = Path("runs")


def choose_folder(job: LoadedJob, out: Path | None, resume: bool) -> RunFolder:
    """Returns the run's folder without changing it. Raises InputError if it cannot be used as asked."""
    folder = _find_folder(job, out, resume)
    if not is_utf8(folder.path):  # The members get the path in messages, which hold only UTF-8.
        cure = "rename the folder whose name has the `?`" + ("" if resume else ", or choose another --out")
        raise InputError(f"{folder.path} cannot be the run's folder, since the path is not UTF-8; {cure}")
    return folder


def _find_folder(job: LoadedJob, out: Path | None, resume: bool) -> RunFolder:
    if resume:
        earlier = sorted(RUNS.glob(f"{job.spec.slug}-{'[0-9]' * 8}-[0-9]*"), reverse=True)
        for path in [out] if out else [job.path.parent, *earlier]:
            if RunFolder(path).is_run():
                return RunFolder(path.absolute())
        raise InputError(
            f"{out} is not a run's folder, so there is nothing to resume; drop --resume to start"
            if out
            else f"--resume found no earlier run of {job.spec.slug} in {RUNS}/; name its folder with --out"
        )
    if out is None:
        stem = f"{job.spec.slug}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return RunFolder(next(RUNS / name for name in names if not (RUNS / name).exists()).absolute())
    try:
        if os.path.lexists(out) and _contents(out):
            cure = ", or add --resume to go on with that run" if RunFolder(out).is_run() else ""
            raise InputError(f"{out} already exists and is not empty; choose another --out{cure}")
    except OSError as error:
        raise InputError(
            f"{out} cannot be the run's folder: {error.strerror}; choose another --out"
        ) from None
    return RunFolder(out.absolute())


def _contents(folder: Path) -> list[Path]:
    """Returns what is in the folder. The root of an empty file system counts as empty."""
    return [path for path in folder.iterdir() if path.name != "lost+found"]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class FolderTaken(InputError):
    """Another job has taken the folder first."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(f"another job is running in {folder.path}; stop it, or choose another --out")


def lock_folder(folder: RunFolder, *, shared: bool, new: bool = False) -> int:
    """Returns a descriptor that keeps other jobs out until it is closed. Raises InputError.

    The coordinators of one `ps-node` job share the lock.
    """
    try:
        lock = os.open(
            folder.marker, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC | (os.O_EXCL if new else 0), 0o666
        )
        fcntl.flock(lock, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, FileExistsError):
        raise FolderTaken(folder) from None
    except OSError as error:
        raise folder.cannot_write(error) from None
    return lock


class Lease:
    """A job's hold on its folder. Making one writes the job there, or raises InputError and changes nothing.

    A resumed job replaces the files that describe the run. The earlier ones are moved aside rather than
    copied, so that they can be put back on a full disk too.
    """

    def __init__(self, folder: RunFolder, job: LoadedJob, data: str, resume: bool) -> None:
        """`data` is what the check of the data found, as JSON, or is empty."""
        self._folder, self._resume, self._made = folder, resume, False
        self._moved: list[str] = []
        try:
            with contextlib.suppress(FileExistsError):  # A dangling link is no rival; the lock fails on it.
                folder.path.mkdir(parents=True)
                self._made = True
        except OSError as error:
            raise folder.cannot_write(error) from None
        self.lock = lock_folder(folder, shared=False, new=not resume)
        if folder.record.exists():
            os.close(self.lock)
            raise InputError(
                f"the job in {folder.path} may have gone on without its launcher; first run `ps-launch "
                f"--attach {shlex.quote(str(folder.path))}`. If its hosts are gone for good, "
                f"remove {folder.record}"
            )
        self._saved = self._progress()
        self._curve_bytes = folder.metrics.stat().st_size if folder.metrics.exists() else 0
        try:
            folder.logs.mkdir(exist_ok=True)
            if resume:
                self._move_aside()
            write_atomically(folder.job, job.dump())
            folder.write_data(data)
        except OSError as error:
            self.undo()
            raise folder.cannot_write(error) from None

    def undo(self) -> None:
        """Leaves the folder as it was found. A resumed run keeps the logs and events of the attempt."""
        folder = self._folder
        with contextlib.suppress(OSError):
            if not self._resume:
                for path in _contents(folder.path):
                    _remove(path)
                return folder.path.rmdir() if self._made else None
            for name in self._moved:
                if (earlier := self._aside / name).is_file():
                    earlier.replace(folder.path / name)
                else:
                    _remove(folder.path / name)
                    with contextlib.suppress(FileNotFoundError):
                        earlier.rename(folder.path / name)
            self._aside.rmdir()
            os.truncate(folder.metrics, self._curve_bytes)

    def settle(self, *, failed: bool, refused: bool = False) -> bool:
        """At the job's end, undoes a resume that has failed or was stopped with nothing new saved.

        Returns whether it did. Such a job's settings may never have been checked against the checkpoint.
        Its report stays, like its logs, unless it was `refused` as bad input.
        """
        stopped = (self._folder.read_result() or {}).get("state") == "interrupted"
        if undone := self._resume and (failed or stopped) and self._progress() <= self._saved:
            if not refused and is_report(report := self._folder.report):
                with contextlib.suppress(OSError):
                    report.replace(self._aside / report.name)
            self.undo()
        else:
            shutil.rmtree(self._aside, ignore_errors=True)
        return undone

    @property
    def _aside(self) -> Path:
        return self._folder.before_resume

    def _progress(self) -> tuple[int, bool]:
        return newest_step(self._folder.checkpoints), self._folder.model.exists()

    def _move_aside(self) -> None:
        folder = self._folder
        _remove(self._aside)  # It is left when a launcher is killed.
        self._aside.mkdir()
        described = folder.job, folder.data, folder.result, folder.last_status, folder.status_url
        is_users = os.path.lexists(folder.report) and not is_report(folder.report)
        for path in (*described, folder.tensorboard, *([] if is_users else [folder.report])):
            with contextlib.suppress(FileNotFoundError):
                path.rename(self._aside / path.name)
            self._moved.append(path.name)
