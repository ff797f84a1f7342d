"""Reads a project's requirements.txt, with the files that it names, for use on another machine."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from pscluster.common.errors import InputError
from pscluster.common.spec.text import read_text_file

MAX_BYTES = 16 << 20
MAX_LINE, MAX_FILES = 4096, 100
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_COMMENT = re.compile(r"(^|\s)#.*")
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+]*://")
_PROJECT = re.compile(r"\./?(?:\[(.*)\])?")
_INDEXES = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_SWITCHES = ("--no-index", "--trusted-host", "--pre", "--prefer-binary")


@dataclass
class RequirementsFile:
    """What a requirements file says, without comments and without its references to other files."""

    requirements: list[Requirement] = field(default_factory=list)
    hashes: dict[int, str] = field(default_factory=dict)
    """The `--hash` options of a requirement, by its index."""
    urls: list[str] = field(default_factory=list)
    """The requirements that have no name."""
    options: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    project_extras: list[str] | None = None
    """The extras with which it asks for the project itself, as `-e .[train]` does. Otherwise None."""
    files: int = 0
    """How often `-r` and `-c` have named a file."""


def parse_requirement(text: str) -> Requirement:
    """Raises InvalidRequirement, also for what the library's parser has not foreseen."""
    try:
        if len(text) <= MAX_LINE:
            return Requirement(text)
    except (SyntaxError, RecursionError, ValueError) as error:
        raise InvalidRequirement(str(error)) from None
    raise InvalidRequirement(f"it has more than {MAX_LINE:,} characters")


def read_requirements(path: Path) -> RequirementsFile:
    """Raises InputError, which names the file and the line."""
    found = RequirementsFile()
    _read_into(found, path, (), constraining=False)
    return found


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yields the place and the text of each line that says something, with its continuations."""
    text, first = "", 0
    for number, line in enumerate([*read_text_file(path, MAX_BYTES, "requirements").split("\n"), ""], 1):
        line, first = " ".join(_COMMENT.sub("", line).split()), first or number
        text += line.removesuffix("\\")
        if not line.endswith("\\"):
            if text:
                yield f"{path}:{first}", text.strip()
            text, first = "", 0


def _read_into(found: RequirementsFile, path: Path, within: tuple[Path, ...], *, constraining: bool) -> None:
    for place, line in _lines(path):
        option, value = match.groups() if (match := _OPTION.fullmatch(line)) else ("", line)
        if option in ("-r", "--requirement", "-c", "--constraint"):
            other, outer = path.parent / value.strip("\"'"), (*within, path.resolve())
            if not os.path.isfile(other) or other.resolve() in outer:
                raise InputError(f"{place}: {value[:200]!r} is missing, or names this file again; correct it")
            found.files += 1
            if found.files > MAX_FILES:
                raise InputError(f"{place}: more than {MAX_FILES} files are named in all; join some")
            _read_into(found, other, outer, constraining=constraining or option in ("-c", "--constraint"))
        elif option in _INDEXES and not (_URL.match(value) or value.startswith(("/", "file:"))):
            raise InputError(f"{place}: the hosts have no {value!r}; give a URL, or a path that they have")
        elif option in ("--no-binary", "--only-binary"):  # pip takes a list, and uv one name at a time.
            found.options += [f"{option} {name.strip()}" for name in value.split(",")]
        elif option in (*_INDEXES, *_SWITCHES):
            found.options.append(f"{option} {shlex.quote(value) if ' ' in value else value}".strip())
        elif option in ("", "-e", "--editable"):
            _add(found, place, value, constraining=constraining)
        elif option != "--require-hashes":  # Hashes are checked wherever they are given.
            raise InputError(f"{place}: --install does not know the option {option}; remove it")


def _add(found: RequirementsFile, place: str, line: str, *, constraining: bool) -> None:
    text, *hashes = re.split(r"\s+(?=--hash)", line)
    if project := _PROJECT.fullmatch(text.strip("\"'")):
        found.project_extras = re.findall(r"[\w.-]+", project[1] or "")
        return
    if _URL.match(text):
        if re.search(r"[/=]pscluster(\.git)?(@.*|\[.*)?$", text, re.IGNORECASE):
            found.requirements.append(Requirement("pscluster"))
        else:
            found.urls.append(text)
        return
    try:
        requirement = parse_requirement(text)
    except InvalidRequirement:
        raise InputError(
            f"{place}: {text[:200]!r} is nothing that a host can install; "
            "write a package, as in `torch==2.4.1`, or a URL"
        ) from None
    is_ours = requirement.name.lower() == "pscluster"
    if text.endswith((".whl", ".zip", ".tar.gz")) and not requirement.url:
        raise InputError(f"{place}: the hosts have no {text!r}; give its URL, or the package's name")
    if constraining:
        found.constraints += [] if is_ours else [str(requirement)]
    else:
        found.hashes[len(found.requirements)] = " ".join(hashes)
        found.requirements.append(requirement)
