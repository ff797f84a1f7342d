"""The jobs and data files that are installed with the package."""

from pathlib import Path

# A path that starts with this lies in the package's configs folder, wherever a host has installed it.
PREFIX = "pscluster:"

FOLDER = (Path(__file__).parents[2] / "configs").resolve()


def bundled_jobs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml"))}


def portable(path: Path) -> str:
    """Returns how a job spells the absolute `path`. `local_path` is the inverse."""
    return PREFIX + path.relative_to(FOLDER).as_posix() if path.is_relative_to(FOLDER) else str(path)


def local_path(spelling: str) -> Path:
    return FOLDER / spelling.removeprefix(PREFIX) if spelling.startswith(PREFIX) else Path(spelling)
