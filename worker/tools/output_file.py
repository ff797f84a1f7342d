"""Writing a tool's output file so that no input is overwritten and no half-written file stays."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pscluster.common.errors import InputError
from pscluster.common.spec.bundled import local_path
from pscluster.worker.tools.opened_model import OpenedModel


def check_spared(output: Path, opened: OpenedModel, inputs: Sequence[Path]) -> None:
    """Raises InputError if the output would replace a file that the model or the command reads."""
    spec = opened.spec
    files: list[Path | str] = [*inputs, opened.job.path, *opened.job.origins.files.values()]
    files += [*spec.model.weight_files, *(spec.model.plugins or ())] if spec.model else [spec.script or ""]
    files += [opened.run.data, opened.run.result] if opened.run else []
    files += [local_path(f) for f in spec.data.files.values() if isinstance(f, str)] if spec.data else []
    for file in files:
        with contextlib.suppress(OSError):
            if file and output.samefile(file):
                raise InputError(
                    f"{output} is an input of this model, and would be lost; choose another name"
                )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to, which becomes `path` only if all goes well. A link to a file stays one."""
    real = Path(os.path.realpath(path))
    if os.path.exists(real) and not real.is_file():
        raise InputError(f"{path} is not a file; name the file to write")
    part = real.with_name(f".{os.getpid()}.{real.name}"[:250])
    try:
        part.touch(exist_ok=False)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place") from None
    try:
        yield part
        part.replace(real)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}; choose another place") from None
    finally:
        part.unlink(missing_ok=True)
