"""Which packages `--install` gives the hosts for a script: the project's own list, or else the launcher's."""

import ast
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import sys
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pscluster.common.errors import InputError
from pscluster.common.spec.text import read_text_file
from pscluster.deploy.hosts.requirements_file import MAX_BYTES, parse_requirement, read_requirements

_FRAMEWORKS = ("torch", "transformers", "lightning", "accelerate")
"""These are modules of pscluster's, and extras that name what each needs."""
_MOST_SOURCES = 2000


@dataclass(frozen=True)
class Packages:
    source: str
    """Where the list comes from, in words."""
    files: dict[str, str]
    """What the installer hands to uv, by name."""
    needs: list[str]
    """The requirements by which a host's Python is judged to have the packages already."""
    pythons: list[str] = field(default_factory=list)
    """The Pythons that uv should prefer to the host's own, or must use if the list has a lock."""
    extras: tuple[str, ...] = ()
    """The extras of pscluster that the project asks for."""
    notices: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.files, self.pythons, self.extras]).encode()).hexdigest()[:12]


def script_packages(script: Path, folder: Path) -> Packages | None:
    """Returns None if the script needs nothing but pscluster. Raises InputError.

    `folder` is where the script's own modules lie. The search for a list begins there.
    """
    for place in _project_folders(folder):
        if (place / "uv.lock").is_file() and (place / "pyproject.toml").is_file():
            if _project(place).get("name") != "pscluster":
                return _from_lock(place)
        elif (place / "requirements.txt").is_file():
            return _from_requirements(place / "requirements.txt")
    return _from_launcher(script, folder, _declared(place))


def _project_folders(folder: Path) -> Iterator[Path]:
    """Yields the folder, and those above it up to the root of its project, if it lies in one."""
    folders = [folder, *(above for above in folder.parents if not Path.home().is_relative_to(above))]
    roots = (
        n for n, own in enumerate(folders) if any((own / m).exists() for m in (".git", "pyproject.toml"))
    )
    yield from folders[: next(roots, 0) + 1]


def _toml(path: Path) -> tuple[str, dict[str, Any]]:
    text = read_text_file(path, MAX_BYTES, "a project's files")
    try:
        return text, tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}; repair it") from None


def _project(folder: Path) -> dict[str, Any]:
    project = _toml(folder / "pyproject.toml")[1].get("project")
    return project if isinstance(project, dict) else {}


def _from_lock(folder: Path) -> Packages:
    path = folder / "uv.lock"
    (text, lock), needs = _toml(path), []
    try:
        locked = {package["name"]: package for package in lock["package"]}
        for name, package in locked.items():
            place = next(
                (package["source"].get(k) for k in ("editable", "virtual") if k in package["source"]), ""
            )
            is_elsewhere = place not in ("", ".") or {"directory", "path"} & package["source"].keys()
            if is_elsewhere and name != "pscluster":
                raise InputError(
                    f"{path}: {name} comes from a folder or a file of this machine, which the hosts lack; "
                    "take it from an index or a git URL, and run `uv lock`"
                )
            for need in package.get("dependencies", []) if place == "." else []:
                if need["name"] == "pscluster":
                    needs += [f"pscluster[{extra}]" for extra in need.get("extra", ())]
                else:
                    version = need.get("version") or locked[need["name"]]["version"]
                    needs.append(
                        f"{need['name']}=={version}" + (f"; {m}" if (m := need.get("marker")) else "")
                    )
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not a lock file that --install knows; run `uv lock` again") from None
    files = {"uv.lock": text, "pyproject.toml": _toml(folder / "pyproject.toml")[0]}
    allowed = ",".join(filter(None, [">=3.11", str(lock.get("requires-python", ""))]))
    return Packages(str(path), files, needs, [allowed])


def _from_requirements(path: Path) -> Packages:
    found = read_requirements(path)
    if found.project_extras is not None:
        found.requirements += _own_dependencies(path, found.project_extras)
    extras, needs, lines = set[str](), [], [*found.options, *found.urls]
    for index, requirement in enumerate(found.requirements):
        if _is_ours(requirement):  # The hosts get the launcher's own.
            extras |= requirement.extras
        else:
            needs.append(str(requirement))
            lines.append(f"{requirement} {found.hashes.get(index, '')}".strip())
    files = {"requirements.txt": _text(lines), "constraints.txt": _text(found.constraints)}
    ours = [f"pscluster[{extra}]" for extra in sorted(extras)]
    return Packages(str(path), files, [*needs, *ours, *found.urls], extras=tuple(sorted(extras)))


def _own_dependencies(path: Path, extras: list[str]) -> list[Requirement]:
    """Returns what the project itself needs. Its sources are sent with the script, and not installed."""
    project = _project(path.parent) if (path.parent / "pyproject.toml").is_file() else {}
    try:
        optional = [need for extra in extras for need in project["optional-dependencies"][extra]]
        return [parse_requirement(need) for need in (*project["dependencies"], *optional)]
    except (KeyError, TypeError, InvalidRequirement):
        raise InputError(
            f"{path} names the project itself, but no pyproject.toml beside it lists those dependencies; "
            "list them in place of the `.`"
        ) from None


def _declared(folder: Path) -> list[Requirement]:
    """Returns the dependencies of the pyproject.toml in this folder, if it has one that lists any."""
    path = folder / "pyproject.toml"
    project = _project(folder) if path.is_file() else {}
    try:
        listed = msgspec.convert(project.get("dependencies", []), list[str])
        return [] if project.get("name") == "pscluster" else [*map(parse_requirement, listed)]
    except ValueError as error:
        why = str(error).partition("\n")[0][:200]
        raise InputError(f"{path}: project.dependencies is no list of packages ({why}); repair it") from None


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _imports(script: Path, folder: Path) -> set[str]:
    """Returns the top-level modules that the script imports, itself or through those in its folder."""
    outside, seen, waiting = set[str](), {script}, [script]
    while waiting and len(seen) < _MOST_SOURCES:
        for name in _imported_by(waiting.pop()):
            top, _, rest = name.partition(".")
            own = [*folder.glob(f"{top}.py"), *(folder / top).rglob("*.py")]
            if top == "pscluster":
                outside |= {rest.partition(".")[0]} & {*_FRAMEWORKS}
            elif (folder / f"{top}.py").exists() or (own and not _is_shadowed(folder / top)):
                waiting += set(own) - seen
                seen.update(own)
            elif top not in sys.stdlib_module_names:
                outside.add(top)
    return outside


def _is_shadowed(package: Path) -> bool:
    """Returns whether Python would prefer an installed package, as `datasets` to a folder of that name."""
    return not (package / "__init__.py").exists() and importlib.util.find_spec(package.name) is not None


def _imported_by(path: Path) -> Iterator[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def requirements_of(name: str, extras: Iterable[str]) -> list[Requirement]:
    """Returns what an installed package requires here with these extras, without the markers."""
    found = []
    for text in importlib.metadata.requires(name) or ():
        with contextlib.suppress(InvalidRequirement):
            need = Requirement(text)
            if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                need.marker = None
                found.append(need)
    return found


def _pin(name: str) -> str | None:
    """Returns the requirement for the version that is installed here, or None if no host could get that."""
    package = importlib.metadata.distribution(name)
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        within = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{within}"
    # A build's own mark, as in 2.4.1+cpu, may not suit the host, and no index but its maker's has it.
    return None if "dir_info" in origin else f"{name}=={package.version.partition('+')[0]}"


def _from_launcher(script: Path, folder: Path, declared: list[Requirement]) -> Packages | None:
    """Of the `declared` requirements, those that this machine does not meet are left to uv."""
    unmet = [need for need in declared if not _is_ours(need) and not _is_met_here(need)]
    listed = [need for need in declared if need not in unmet]
    modules, owners = _imports(script, folder), importlib.metadata.packages_distributions()
    extras = modules & {*_FRAMEWORKS} & owners.keys()
    waiting = [Requirement(name) for module in sorted(modules) for name in owners.get(module, ())]
    waiting += [Requirement(f"pscluster[{extra}]") for extra in sorted(extras)]
    waiting += listed
    always = {canonicalize_name(need.name) for need in requirements_of("pscluster", ())}
    direct, pins, seen = set[str](), dict[str, str | None](), set[str]()
    while waiting:
        need = waiting.pop()
        name = canonicalize_name(need.name)
        if (key := f"{name}{sorted(need.extras)}") not in seen:
            seen.add(key)
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                further = requirements_of(name, need.extras)
                waiting += further
                if name == "pscluster":
                    direct |= {canonicalize_name(own.name) for own in further} - always
                else:
                    pins[name] = _pin(name)
    direct |= {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    direct |= {canonicalize_name(need.name) for need in listed}
    for need in unmet:
        pins.pop(canonicalize_name(need.name), None)
    wanted = [pin for name, pin in sorted(pins.items()) if pin and name in direct]
    wanted += [str(need) for need in (*unmet, *(own for own in listed if own.extras and not _is_ours(own)))]
    local = [name for name, pin in sorted(pins.items()) if pin is None]
    if not (unmet or (direct & pins.keys()) - always):
        return None
    # What was never installed beside this machine's versions may not go with all of them.
    held = [] if unmet else sorted(filter(None, pins.values()))
    files = {"requirements.txt": _text(wanted), "constraints.txt": _text(held)}
    notices = tuple(
        f"--install leaves out {name}, which was installed from a folder of this machine; "
        f"put it below {os.fspath(folder)}, or give its URL in a requirements.txt there"
        for name in local
    )
    python = f"{sys.version_info[0]}.{sys.version_info[1]}"
    return Packages("the versions on this machine", files, wanted, [python], notices=notices)


def _is_ours(need: Requirement) -> bool:
    return canonicalize_name(need.name) == "pscluster"


def _is_met_here(need: Requirement) -> bool:
    """One with a marker may be meant for other machines, so it does not count."""
    return not need.marker and is_met(str(need))


def is_met(text: str) -> bool:
    """Returns whether this Python has what a requirement asks for. One with a URL cannot be told."""
    try:
        need = parse_requirement(text)
        if need.marker and not need.marker.evaluate():
            return True
        version = importlib.metadata.version(need.name)
    except (ValueError, KeyError, importlib.metadata.PackageNotFoundError):  # A marker may compare anything.
        return False
    plain = requirements_of(need.name, ()) if need.extras else []
    further = (
        [own for own in requirements_of(need.name, need.extras) if own not in plain] if need.extras else []
    )
    return not need.url and need.specifier.contains(version, True) and all(map(is_met, map(str, further)))
