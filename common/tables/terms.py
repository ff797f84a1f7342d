"""What all members agree on about tables: a key's bucket, a row's first value and its record. Plain NumPy."""

import hashlib
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats, Model, TableSpec
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import View
from pscluster.common.splitmix import GOLDEN, mix

Keys = npt.NDArray[np.int64]

MAX_TABLES, MAX_DIM = 256, 65536
STATE = {"sgd": (), "adagrad": ("sum",), "adam": ("exp_avg", "exp_avg_sq")}
"""The sparse optimisers, and their state for each row under PyTorch's names."""
KEY_VALUES = 2
"""A record is float32: a key's eight bytes, the row, and the optimiser's state."""
DRAW_MEAN, DRAW_STD = 131070, 37837.2272
"""These describe a sum of four uniform 16-bit numbers, which is near normal and the same on any host."""
TABLE_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


class TableOptions(NamedTuple):
    """A table's options for one step. They travel with each push."""

    lr: float
    weight_decay: float = 0.0
    eps: float = 1e-10
    beta1: float = 0.9
    beta2: float = 0.999
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0


class Limits(NamedTuple):
    """How a holder of tables spends its memory."""

    excess: Callable[[int], str | None] = lambda held: None
    """Says in words why so many bytes are too many."""
    part_bytes: int = 2 << 20
    least_spare_bytes: int = 32 << 20
    spare: float = 0.06
    """The old rows that checkpoints under way may keep, as a part of the tables. Beyond it, steps wait."""


def check_table(table: TableSpec) -> None:
    if not isinstance(table.name, str) or not TABLE_NAME.fullmatch(table.name):
        raise InputError(
            f"{table.name!r} cannot name a table or its folder; use up to 100 letters, digits and . - _"
        )
    if isinstance(table.dim, bool) or not isinstance(table.dim, int) or not 0 < table.dim <= MAX_DIM:
        raise InputError(f"a row of {table.name} must have 1 to {MAX_DIM} values, not {table.dim!r}")
    if not isinstance(table.rule, str) or table.rule not in STATE:
        raise InputError(f"the optimizer of {table.name} must be sgd, adagrad or adam, not {table.rule!r}")


def check_tables(model: Model) -> None:
    if model.tables and MODES[model.sync.mode].steps_locally:
        raise InputError(
            f"local mode gives each worker a copy of the model, so it cannot train the table "
            f"{model.tables[0].name}; set sync.mode to sync or async",
            key=("sync", "mode"),
        )
    if len(model.tables) > MAX_TABLES:
        raise InputError(f"a model may have {MAX_TABLES} tables; let features with equal rows share one")


def width(table: TableSpec, *, with_state: bool = True) -> int:
    """Returns the number of float32 values in one of the table's records."""
    state_rows = len(STATE[table.rule]) if with_state else 0
    return KEY_VALUES + table.dim * (1 + state_rows)


def keys_of(records: Floats) -> Keys:
    return np.ascontiguousarray(records[:, :KEY_VALUES]).view(np.int64).reshape(-1)


def bucket_chunks(model: Model, view: View) -> range:
    """Returns the chunk numbers of the buckets. Each slot of the placement has one: `chunk % slots`."""
    slots = len(view.placement)
    return range(slots << 20, (slots << 20) + slots) if model.tables else range(0)


def buckets_of(keys: Keys, buckets: int) -> npt.NDArray[np.uint16]:
    high = mix(keys.view(np.uint64) + GOLDEN) >> np.uint64(32)
    return (high * np.uint64(buckets) >> np.uint64(32)).astype(np.uint16)


def table_seed(table: TableSpec, seed: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {table.name}".encode()).digest()[:7])


def as_keys(table: TableSpec, keys: npt.ArrayLike) -> Keys:
    """Converts whole numbers of any type, a uint64 to the int64 of the same bits. Raises InputError."""
    given = np.asarray(keys)
    if given.size and given.dtype.kind not in "iu":
        raise InputError(
            f"the keys of {table.name} must be whole numbers that fit an int64, not {given.dtype}"
        )
    return given.astype(np.int64, copy=False)


def initial_rows(table: TableSpec, seed: int, keys: npt.ArrayLike) -> Floats:
    """Returns the values of rows that no step has touched, for keys of any shape. `seed` is the job's."""
    keys = as_keys(table, keys)
    base = mix(keys.reshape(-1).view(np.uint64) + np.uint64(table_seed(table, seed)))
    bits = mix(base[:, None] + np.arange(1, table.dim + 1, dtype=np.uint64) * GOLDEN)
    draws = bits.view(np.uint16).reshape(*keys.shape, table.dim, 4).sum(-1, np.int32) - DRAW_MEAN
    rows: Floats = draws.astype(np.float32) * np.float32(table.std / DRAW_STD) + np.float32(table.mean)
    return rows
