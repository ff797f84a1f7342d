"""The running pscluster as a wheel, whether it came from a wheel, a git URL or an editable checkout."""

import base64
import functools
import hashlib
import io
import os
from pathlib import Path

import pscluster
from pscluster.common.errors import InputError

NAME = f"pscluster-{pscluster.__version__}-py3-none-any.whl"
_ABOUT = b"Wheel-Version: 1.0\nGenerator: pscluster\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _package_files() -> dict[str, Path]:
    """Returns the package's files by their names in a wheel. In a checkout, its folders are links."""
    root, files = Path(pscluster.__file__).parent, {}
    for folder, children, names in os.walk(root, followlinks=True):
        children[:] = [child for child in children if child != "__pycache__" and child[0] != "."]
        for path in (Path(folder, name) for name in names if name[0] != "."):
            if path.is_file():
                files[f"pscluster/{path.relative_to(root).as_posix()}"] = path
    return dict(sorted(files.items()))


@functools.cache
def code_digest() -> str:
    """Returns a digest of the source, which tells two commits of one version apart."""
    digest = hashlib.sha256()
    for name, path in _package_files().items():
        if path.suffix in (".py", ".cu"):
            digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:12]


def build() -> bytes:
    """Returns the wheel's bytes, or raises InputError. It needs no build tool and no network."""
    import importlib.metadata
    import zipfile

    try:
        installed = importlib.metadata.distribution("pscluster")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(
            "--install needs pscluster to be installed here; run `pip install .` in it"
        ) from None
    about = f"pscluster-{pscluster.__version__}.dist-info"
    # An editable install's record may be of an older version, so only its requirements are taken.
    fields = ["Metadata-Version: 2.1", "Name: pscluster", f"Version: {pscluster.__version__}"]
    for key in ("Requires-Python", "Provides-Extra"):
        fields += [f"{key}: {value}" for value in installed.metadata.get_all(key) or ()]
    fields += [f"Requires-Dist: {need}" for need in installed.requires or ()]
    files = {name: path.read_bytes() for name, path in _package_files().items()}
    files[f"{about}/METADATA"] = "\n".join([*fields, ""]).encode()
    files[f"{about}/entry_points.txt"] = (installed.read_text("entry_points.txt") or "").encode()
    files[f"{about}/WHEEL"] = _ABOUT
    record = [
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b'=').decode()},{len(data)}"
        for name, data in files.items()
    ]
    files[f"{about}/RECORD"] = "\n".join([*record, f"{about}/RECORD,,", ""]).encode()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return archive.getvalue()
