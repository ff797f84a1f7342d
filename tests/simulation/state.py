"""What a simulated script keeps on its worker, and the checks that this is one process's."""

from typing import NamedTuple

import numpy as np

from pscluster.common.stored.checkpoint_format import SCRIPT_STATE, WEIGHTS
from tests.simulation.oracle import Violation


class State(NamedTuple):
    batches: tuple[int, ...]
    """The steps that the script has seen finish, as a running average would have."""
    values: np.ndarray | None
    """The weights and the momentum, if the worker runs the optimiser."""

    def files(self):
        files = {SCRIPT_STATE: BytesFile(bytes(self.batches))}
        return files if self.values is None else files | {WEIGHTS: BytesFile(self.values.tobytes())}

    @classmethod
    def read(cls, files):
        values = np.frombuffer(files[WEIGHTS], np.float32).reshape(2, -1) if files.get(WEIGHTS) else None
        return cls(tuple(files.get(SCRIPT_STATE, b"")), values)


class BytesFile:
    def __init__(self, data):
        self.data, self.size = data, len(data)

    def read(self, offset, count):
        return self.data[offset : offset + count]


def frozen_bytes(digest):
    return digest.encode() * 3


def check_state(oracle, stamp, state, kind):
    truth = oracle.version(stamp)
    if state.batches != truth.batches:
        raise Violation(kind, f"the script's state has the steps {state.batches} at {stamp}")
    if oracle.model.updates_on_workers and not (
        state.values is not None and oracle.has_chunk(stamp, slice(None), [truth.updates], list(state.values))
    ):
        raise Violation(kind, f"a worker's weights or momentum are not those of {stamp}")
