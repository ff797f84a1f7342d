"""Tables on disk, as `.npy` files that plain NumPy reads. Nothing in them depends on the cluster's layout.

tables/NAME/table.json   the format, the numbers of rows and values, and what gives a missing row
            keys.npy     int64 [rows], in no particular order
            rows.npy     float32 [rows, dim]
            sum.npy ...  in a checkpoint, the optimiser's state in the same shape
"""

import io
import os
import shutil
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
from numpy.lib import format as npy

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats, TableSpec
from pscluster.common.protocol.view import Natural
from pscluster.common.stored.decoding import decode_json
from pscluster.common.stored.runfolder import sync_folder, write_atomically
from pscluster.common.tables import terms
from pscluster.common.tables.terms import KEY_VALUES, STATE, Keys

FORMAT = 1
TABLES, ABOUT, KEYS, ROWS = "tables", "table.json", "keys.npy", "rows.npy"
EXPORTED = (ABOUT, KEYS, ROWS)
SCANNED_KEYS = 1 << 20
_CURE = "export it again, or use a checkpoint's"


class About(msgspec.Struct, frozen=True):
    format: int
    name: str
    dim: Natural
    rows: Natural
    seed: int
    mean: float
    std: float


def value_files(table: TableSpec, with_state: bool = True) -> list[str]:
    return [ROWS, *(f"{name}.npy" for name in STATE[table.rule] if with_state)]


def _header(dtype: type, shape: tuple[int, ...]) -> bytes:
    """Returns a `.npy` header. Its length does not depend on the first axis, so it can be rewritten."""
    out = io.BytesIO()
    npy.write_array_header_1_0(out, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return out.getvalue()


def _mapped(path: Path, dtype: type, *shape: int | None) -> npt.NDArray[Any]:
    """Maps an array of this type and shape, where None is any length. Raises InputError."""
    try:
        array = npy.open_memmap(path, "r")
    except OSError as error:
        raise _unreadable(error, path) from None
    except Exception:  # The header is a Python literal, and a damaged one fails in many ways.
        raise InputError(f"{path} is damaged; {_CURE}") from None
    fits = array.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
    if array.dtype != dtype or not fits:
        raise InputError(f"{path} does not fit the other files of its table; {_CURE}")
    return array


def _unreadable(error: OSError, path: Path) -> InputError:
    return InputError(f"cannot read {path}: {error.strerror}; a finished run has its tables in {TABLES}/NAME")


class TableWriter:
    """Owns one table's files while they are written, and appends records as they come. Raises OSError."""

    def __init__(self, folder: Path, table: TableSpec, seed: int, with_state: bool) -> None:
        if not terms.TABLE_NAME.fullmatch(table.name):  # It has come from a member.
            raise OSError(f"{table.name!a} cannot name a table's folder")
        self._folder, self._table, self._seed = folder / table.name, table, seed
        self._names = [KEYS, *value_files(table, with_state)]
        self.rows = 0
        self._folder.mkdir(parents=True)
        for name in self._names:
            (self._folder / name).write_bytes(self._header(name))

    def write(self, records: Floats) -> None:
        values = np.split(records[:, KEY_VALUES:], len(self._names) - 1, axis=1)
        for name, columns in zip(self._names, [records[:, :KEY_VALUES], *values], strict=True):
            with (self._folder / name).open("ab") as file:
                file.write(np.ascontiguousarray(columns).data)
        self.rows += len(records)

    def finish(self) -> list[Path]:
        """Makes the files complete and durable, and returns them."""
        for name in self._names:
            with (self._folder / name).open("r+b") as file:
                file.write(self._header(name))
                file.flush()
                os.fsync(file.fileno())
        table = self._table
        about = About(FORMAT, table.name, table.dim, self.rows, self._seed, table.mean, table.std)
        write_atomically(
            self._folder / ABOUT, msgspec.json.format(msgspec.json.encode(about)).decode() + "\n"
        )
        sync_folder(self._folder)
        sync_folder(self._folder.parent)
        return [self._folder / name for name in (ABOUT, *self._names)]

    def _header(self, name: str) -> bytes:
        if name == KEYS:
            return _header(np.int64, (self.rows,))
        return _header(np.float32, (self.rows, self._table.dim))


def copy_export(source: Path, target: Path) -> None:
    """Copies a checkpoint's tables without their optimiser's state."""
    for table in source.iterdir():
        (target / table.name).mkdir(parents=True)
        for name in EXPORTED:
            with shutil.copyfile(table / name, target / table.name / name).open("rb") as file:
                os.fsync(file.fileno())
        sync_folder(target / table.name)


def put_in_place(source: Path, target: Path) -> None:
    """Moves each finished table into the folder `target`, in place of any of its name."""
    target.mkdir(exist_ok=True)
    for table in list(source.iterdir()):
        if (old := target / table.name).exists():
            shutil.move(old, source / f".old-{table.name}")
        shutil.move(table, old)
    sync_folder(target)
    shutil.rmtree(source)


class BucketReader:
    """Gives a checkpoint's table bucket by bucket, however many those are. It keeps two bytes a row."""

    def __init__(self, folder: Path, table: TableSpec, buckets: int) -> None:
        """Raises InputError."""
        self._table = table
        self._paths = [folder / table.name / name for name in (KEYS, *value_files(table))]
        keys = _mapped(self._paths[0], np.int64, None)
        for path in self._paths[1:]:
            _mapped(path, np.float32, len(keys), table.dim)
        self._buckets = np.empty(len(keys), np.uint16)
        for start in range(0, len(keys), SCANNED_KEYS):
            part = slice(start, start + SCANNED_KEYS)
            self._buckets[part] = terms.buckets_of(np.asarray(keys[part]), buckets)

    def read(self, bucket: int, start: int, size: int) -> tuple[Floats, int | None]:
        """Returns about `size` bytes of records from row `start` of the files on, and where to go on from."""
        most, rows = max(1, size // (4 * terms.width(self._table))), np.empty(0, np.int64)
        while start < len(self._buckets) and not len(rows):
            rows = start + np.flatnonzero(self._buckets[start : start + SCANNED_KEYS] == bucket)
            start = int(rows[most]) if len(rows) > most else start + SCANNED_KEYS
        # Mapped anew each time, so that what has been read does not stay in this process.
        keys, *values = (np.load(path, "r")[rows[:most]] for path in self._paths)
        records = np.concatenate([keys.view(np.float32).reshape(-1, KEY_VALUES), *values], axis=1)
        return records, start if start < len(self._buckets) else None


class StoredTable:
    """An exported table, or one of a checkpoint. `keys` and `rows` are mapped from their files."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        """`folder` has `table.json`. Raises InputError."""
        path = Path(folder)
        try:
            text = (path / ABOUT).read_bytes()
            version = decode_json(text, dict).get("format")
            if isinstance(version, int) and version > FORMAT:
                raise InputError(
                    f"{path} has format {version}; this pscluster reads up to {FORMAT}. Upgrade it"
                )
            about = decode_json(text, About)
        except OSError as error:
            raise _unreadable(error, path / ABOUT) from None
        except msgspec.DecodeError as error:
            raise InputError(f"{path / ABOUT} is damaged ({error}); {_CURE}") from None
        self.keys: Keys = _mapped(path / KEYS, np.int64, about.rows)
        self.rows: Floats = _mapped(path / ROWS, np.float32, about.rows, about.dim)
        self.spec, self.seed = TableSpec(about.name, about.dim, "sgd", about.std, about.mean), about.seed
        self._order: Keys | None = None

    def lookup(self, keys: npt.ArrayLike) -> Floats:
        """Returns the rows of keys of any shape. A key that no step has touched gives its initial value."""
        given = terms.as_keys(self.spec, keys)
        flat = given.reshape(-1)
        out, known = np.empty((len(flat), self.spec.dim), np.float32), np.zeros(len(flat), bool)
        if len(self.keys):
            self._order = np.argsort(self.keys) if self._order is None else self._order
            places = np.searchsorted(self.keys, flat, sorter=self._order)
            rows = self._order[np.minimum(places, len(self.keys) - 1)]
            known = self.keys[rows] == flat
            out[known] = self.rows[rows[known]]
        out[~known] = terms.initial_rows(self.spec, self.seed, flat[~known])
        return out.reshape(*given.shape, self.spec.dim)
