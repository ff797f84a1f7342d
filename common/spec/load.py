"""From a file's name and `--set` options to a checked job, with errors that name a file and a line."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pscluster.common.errors import InputError, Key, encodable
from pscluster.common.spec import bundled
from pscluster.common.spec.data import INHERITED_KEYS, raw_sources
from pscluster.common.spec.data_source import FILE_KEYS, NUMBER_OR_FILE
from pscluster.common.spec.document import MAX_BYTES, Document, YamlError, dotted, dump_yaml, parse_yaml
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.overrides import apply_overrides
from pscluster.common.spec.text import read_text_file
from pscluster.common.spec.validate import nearest, validate


@dataclass(frozen=True)
class Origins:
    """Where each key of a job was written."""

    file: str
    lines: Mapping[Key, int]
    overrides: Mapping[Key, str]
    files: Mapping[Key, str] = field(default_factory=dict)
    """The file of each key in `lines` that was not written in `file`."""

    def override_of(self, key: Key) -> str | None:
        """Returns the last `--set` that gave `key` its value, or that created it for a key inside it."""
        for place, text in reversed(list(self.overrides.items())):
            if key[: len(place)] == place or (place[: len(key)] == key and key not in self.lines):
                return text
        return None

    def place(self, key: Key) -> str:
        if text := self.override_of(key):
            return f"--set {text}"
        while key and key not in self.lines:
            key = key[:-1]
        return f"{self.files.get(key, self.file)}:{self.lines[key]}" if key else self.file

    @contextmanager
    def located(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not error.key:
                raise
            raise InputError(f"{self.place(error.key)}: {dotted(error.key)}: {error}") from None


@dataclass(frozen=True)
class LoadedJob:
    """A valid job, with the file and the lines that it came from."""

    spec: JobSpec
    path: Path
    origins: Origins

    def dump(self) -> str:
        """Returns YAML that loads as the same spec from any folder."""
        plain: Any = _plain(self.spec)
        if self.spec.script:
            del plain["optimizer"]
            plain["train"] = self.spec.train.model_dump(exclude_unset=True, exclude_none=True)
        else:
            del plain["args"]
            _keep_from_inheriting(plain["data"])
        return dump_yaml(plain)

    def located(self) -> AbstractContextManager[None]:
        """Rewrites an InputError that has a key as "job.yaml:12: train.batch: message", with no key."""
        return self.origins.located()


def load_job(job: str, overrides: Sequence[str] = ()) -> LoadedJob:
    """Reads a job file, a script, a bundled job or a run's folder. Its InputError names file and line.

    No data file is opened, and the layers are left to the layer engine.
    """
    path = find_job(job)
    raw: Any = {"script": path.name}
    lines: Mapping[Key, int] = {}
    if path.suffix != ".py":
        document = _read(path)
        raw, lines = document.value, document.lines
    # A bundled job names its own files with a prefix, so any other path is one of the user's.
    folder = Path() if path.resolve().parent == bundled.FOLDER else None
    return job_from(raw, path, lines, overrides, folder=folder)


def load_module(name: str, overrides: Sequence[str] = ()) -> LoadedJob:
    """Returns the job that runs this module from the working folder. The module is not looked for."""
    if not name.strip():
        raise InputError("-m is empty; name a module, as in -m pkg.train")
    raw = {"name": name[:255], "module": name}
    job = job_from(raw, Path(f"-m {name}"), {}, overrides, folder=Path())
    return replace(job, path=Path("job.yaml").absolute())


def job_from(
    raw: dict[str, Any],
    path: Path,
    lines: Mapping[Key, int],
    overrides: Sequence[str] = (),
    *,
    files: Mapping[Key, str] | None = None,
    folder: Path | None = None,
) -> LoadedJob:
    """Applies the overrides to `raw`, makes its paths absolute, and validates it.

    `raw` is a job that was parsed or translated from `path`, and is changed in place.
    `files` names the file of each key of `lines` that was written elsewhere. Relative paths start from
    `folder`, by default that of `path`. Raises InputError, already located.
    """
    origins = Origins(str(path), lines, apply_overrides(raw, list(overrides)), files or {})
    if raw.get("name") is None:
        raw["name"] = encodable(path.stem)
    if raw.get("module") is not None and raw.get("script") is None:
        raw["script"] = "."
    with origins.located():
        for key in _path_keys(raw):
            _anchor(raw, key, Path() if origins.override_of(key) else folder or path.parent)
        return LoadedJob(validate(JobSpec, raw), path.absolute(), origins)


def _path_keys(raw: dict[str, Any]) -> Iterator[Key]:
    yield from (("script",), ("data", "folder"))
    for place, source in raw_sources(raw.get("data")):
        named = (key for key in FILE_KEYS if key not in NUMBER_OR_FILE or isinstance(source.get(key), str))
        yield from (("data", *place, key) for key in named)
    if not isinstance(model := raw.get("model"), dict):
        return
    for key in ("weights", "plugins"):
        if isinstance(files := model.get(key), list):
            yield from (("model", key, index) for index in range(len(files)))
        else:
            yield ("model", key)


def find_job(job: str) -> Path:
    """Returns the file that a command's JOB stands for. Raises InputError."""
    path = Path(os.path.expanduser(job))
    jobs = bundled.bundled_jobs()
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if (name := job.removesuffix(".yaml")) in jobs:
        return jobs[name]
    if job and os.path.isdir(path):
        if os.path.isfile(path / "job.yaml"):
            return path / "job.yaml"
        raise InputError(f"{job} is a folder with no job.yaml in it; name the job's file")
    close = nearest(path.stem, jobs)
    hint = f"; did you mean {close!r}?" if close else "."
    raise InputError(
        f"{job!r} is neither a file nor a bundled job{hint} The bundled jobs are {', '.join(jobs)}"
    )


def _read(path: Path) -> Document:
    try:
        document = parse_yaml(read_text_file(path, MAX_BYTES, "a job file"))
    except YamlError as error:
        raise InputError(f"{path}:{error.line}: {error}") from None
    except ValueError as error:  # PyYAML's answer to some escapes
        raise InputError(f"{path} {error}") from None
    if not isinstance(document.value, dict):
        fault = "is empty" if document.value is None else "is not a job"
        raise InputError(f"{path} {fault}; a job is a YAML file with the sections `model:` and `data:`")
    return document


def _anchor(raw: Any, key: Key, folder: Path) -> None:
    """Makes the path at `key` absolute. Whatever is not a path is left for validation to judge."""
    for part in key[:-1]:
        raw = raw.get(part) if isinstance(raw, dict) else None
    in_list = isinstance(raw, list) and isinstance(key[-1], int)
    given = raw[key[-1]] if in_list else raw.get(key[-1]) if isinstance(raw, dict) else None
    if type(given) is int:
        given = str(given)
    if not isinstance(given, str) or not given or "://" in given or given.startswith(bundled.PREFIX):
        return
    if any(ord(character) < 32 for character in given):
        raise InputError("the path holds a control character; write it with / and not with \\", key=key)
    path = (folder / os.path.expanduser(given)).absolute()
    # A link keeps its own name, which may tell the format; only the folders are resolved.
    path = Path(os.path.realpath(path.parent), path.name)
    raw[key[-1]] = bundled.portable(path) if key[0] == "data" else str(path)


def _keep_from_inheriting(data: dict[str, Any]) -> None:
    """A key that a test set has unset must not come back from the training set when the job is read again."""
    sources = dict(raw_sources(data))
    for key, source in sources.items():
        like = sources.get(("train", *key[2 if key[0] == "tests" else 1 :]), {})
        source.update({name: None for name in like if name in INHERITED_KEYS and name not in source})


def _plain(value: object) -> object:
    """Returns a spec as plain values, without the keys that are unset."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {
            fields[name].alias or name: _plain(item)
            for name, item in value
            if item is not None or fields[name].default is not None
        }
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
