"""Which of the user's files the launcher sends to each host's work folder."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from pscluster.common.spec.bundled import FOLDER
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.supervise.orders import PIECE_BYTES, SentPiece
from pscluster.worker.data.fetch.files import blame, reading
from pscluster.worker.script.modules import module_file

SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".conf", ".prototxt")
MAX_SOURCE_BYTES = 1 << 20
MAX_SOURCES_BYTES = 16 << 20
MAX_SOURCES = 2000
MAX_LOOKED_AT = 20_000
MAX_WEIGHTS_BYTES = 1 << 30
_SENT = ".pscluster"
_FOREIGN_FOLDERS = ("__pycache__", "node_modules", "site-packages")


class Parcel(msgspec.Struct):
    """All that a machine with a worker is sent."""

    files: dict[str, bytes] = {}
    """By their names in the work folder."""
    weights: dict[str, str] = {}
    """The paths on the launcher's machine, by key. These files are read only as they are sent."""
    paths: dict[str, str] = {}
    """The names in the work folder, by their keys for `JobSpec.with_paths`."""


def _is_source_folder(path: Path) -> bool:
    """Returns False for an environment, and for a run's folder, whose ticket holds a secret."""
    if (
        path.name in _FOREIGN_FOLDERS
        or os.path.exists(path / "pyvenv.cfg")
        or os.path.isdir(path / "conda-meta")
    ):
        return False
    return not RunFolder(path).is_run()


def _walk(root: Path) -> Iterator[os.DirEntry[str]]:
    """Yields what lies below the folder, nearest first. Links to folders are not followed."""
    folders = deque([root])
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name.isprintable():
                    if entry.is_dir(follow_symlinks=False) and _is_source_folder(Path(entry.path)):
                        folders.append(Path(entry.path))
                    yield entry


def sources(job: Path, notices: list[str]) -> dict[str, bytes]:
    """Returns the job's file and the source files below its folder, by relative path.

    If it reaches a limit, it adds a notice.
    """
    files: dict[str, bytes] = {}
    total = 0
    for seen, entry in enumerate(_walk(job.parent)):
        if seen >= MAX_LOOKED_AT or len(files) >= MAX_SOURCES or total >= MAX_SOURCES_BYTES:
            notices.append(
                f"{job.parent} holds too much to send whole, so the hosts get its nearest {len(files):,} "
                "source files; if the job needs others, give it a folder of its own"
            )
            break
        wanted = entry.name.endswith(SOURCE_SUFFIXES) or entry.path == str(job)
        with contextlib.suppress(OSError):
            if wanted and entry.name != "ticket.json" and entry.is_file():
                if entry.stat().st_size <= MAX_SOURCE_BYTES:
                    data = files[os.path.relpath(entry.path, job.parent)] = Path(entry.path).read_bytes()
                    total += len(data)
                elif entry.name.endswith(".py"):
                    notices.append(f"{entry.path} is above {MAX_SOURCE_BYTES >> 20} MiB, so it is not sent")
    return files


def module_sources(module: str, folder: str, root: Path, notices: list[str]) -> dict[str, bytes]:
    """Returns the files of the module's package, by their paths from `root`, if that lies in `folder`.

    `sources` may have missed them, behind a link or a limit. An installed package is not sent.
    """
    path, package = Path(module_file(module, folder)), Path(folder, module.partition(".")[0])
    found = {}
    if path.is_relative_to(package):
        found = {package / name: data for name, data in sources(package / "__init__.py", notices).items()}
    if found or path.parent == Path(folder):
        found[path] = path.read_bytes()
    return {os.path.relpath(file, root): data for file, data in found.items()}


def weights_by_key(spec: JobSpec) -> dict[str, str]:
    """Returns the files of `model.weights`, by their keys for `JobSpec.with_paths`."""
    weights = spec.model.weights if spec.model else None
    if isinstance(weights, str):
        return {"model.weights": weights}
    return {f"model.weights.{index}": file for index, file in enumerate(weights or ())}


def sent_name(key: str, path: str) -> str:
    """Returns where the file of that key lies in a work folder. It keeps its name, which messages show."""
    return f"{_SENT}/{key}/{os.fsencode(os.path.basename(path)).decode(errors='replace')}"


def large_weights(spec: JobSpec) -> list[str]:
    """Returns the keys of those files of `model.weights` that are too large to be sent."""
    found = weights_by_key(spec).items()
    return [key for key, path in found if os.path.isfile(path) and os.path.getsize(path) > MAX_WEIGHTS_BYTES]


def read_plugins(spec: JobSpec) -> list[tuple[str, bytes]]:
    """Returns the path and the source of each of `model.plugins`. Raises InputError."""
    found = []
    for index, path in enumerate((spec.model and spec.model.plugins) or ()):
        with blame("model", "plugins", index), reading(Path(path)):
            found.append((path, Path(path).read_bytes()))
    return found


def pack(spec: JobSpec, main: Path, notices: list[str]) -> Parcel:
    """Reads the folder of the job's file `main`, or the script's if that lies elsewhere."""
    parcel, script, said = Parcel(), spec.script, list[str]()
    if script and not Path(script).is_relative_to(main.parent.resolve()):
        main = Path(script, "job.yaml") if spec.module else Path(script)
    root = main.parent.resolve()
    if root != FOLDER:
        parcel.files = sources(root / main.name, said)
    if script:
        name = parcel.paths["script"] = os.path.relpath(script, root)
        if spec.module:
            parcel.files |= module_sources(spec.module, script, root, said)
        else:
            parcel.files[name] = Path(script).read_bytes()
    for index, (path, source) in enumerate(read_plugins(spec)):
        name = parcel.paths[f"model.plugins.{index}"] = sent_name(f"model.plugins.{index}", path)
        parcel.files[name] = source
    large = large_weights(spec)
    parcel.weights = {key: path for key, path in weights_by_key(spec).items() if key not in large}
    parcel.paths |= {key: sent_name(key, path) for key, path in parcel.weights.items()}
    notices += dict.fromkeys(said)
    return parcel


def pieces(files: Mapping[str, bytes], weights: Mapping[str, str]) -> Iterator[SentPiece]:
    """Yields the orders that send the files and the weights.

    The weights' files are read only as they are sent, which may raise OSError.
    """
    for name, data in files.items():
        for start in range(0, len(data) or 1, PIECE_BYTES):
            yield SentPiece(name, data[start : start + PIECE_BYTES])
    for key, path in weights.items():
        with open(path, "rb") as file:
            while data := file.read(PIECE_BYTES):
                yield SentPiece(sent_name(key, path), data)
