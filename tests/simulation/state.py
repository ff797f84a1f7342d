"""What a simulated script keeps on its worker, and the checks that this is one process's."""

import contextlib
from typing import NamedTuple
from unittest.mock import patch

import msgspec
import numpy as np

from pscluster.common.protocol import download
from pscluster.common.stored.checkpoint_format import SCRIPT_STATE, WEIGHTS, Summary
from pscluster.worker.protocol import shelf
from tests.simulation.oracle import Violation

BLOCK_BYTES = 6000
"""The simulated files are small, and must still take several blocks."""
GLIMPSED = slice(None, None, 200)
SUMMARY = msgspec.json.encode(Summary([], "", open_ended=False))


@contextlib.contextmanager
def small_blocks():
    with patch.object(download, "BLOCK_BYTES", BLOCK_BYTES), patch.object(shelf, "BLOCK_BYTES", BLOCK_BYTES):
        yield


class State(NamedTuple):
    batches: tuple[int, ...]
    """The steps that the script has seen finish, as a running average would have."""
    values: np.ndarray | None
    """The weights and the momentum, if the worker runs the optimiser."""
    glimpse: tuple[float, ...] = ()
    """Otherwise some of the weights as the script saw them after its last step, as an average would have."""
    drift: str = ""
    """The last worker on which this copy has drifted. That stands for a difference within rounding."""

    def with_weights(self, weights):
        """Tensors that have been unfrozen lie behind the others, and never change."""
        return self._replace(values=np.stack([weights[: self.values.shape[1]], self.values[1]]))

    def files(self):
        files = {SCRIPT_STATE: BytesFile(msgspec.json.encode((self.batches, self.glimpse, self.drift)))}
        return files if self.values is None else files | {WEIGHTS: BytesFile(self.values.tobytes())}

    @classmethod
    def read(cls, files):
        values = np.frombuffer(files[WEIGHTS], np.float32).reshape(2, -1) if files.get(WEIGHTS) else None
        batches, glimpse, drift = msgspec.json.decode(files.get(SCRIPT_STATE) or b'[[], [], ""]')
        return cls(tuple(batches), values, tuple(glimpse), drift)


class BytesFile:
    def __init__(self, data):
        self.data, self.size = data, len(data)

    def read(self, offset, count):
        return self.data[offset : offset + count]


def frozen_bytes(digest):
    return digest.encode() * 8000


def check_state(oracle, stamp, state, kind):
    truth = oracle.version(stamp)
    if state.batches != truth.batches:
        raise Violation(kind, f"the script's state has the steps {state.batches} at {stamp}")
    if state.glimpse and not oracle.has_weights(stamp, np.array(state.glimpse), GLIMPSED):
        raise Violation(kind, f"the script's state has seen other weights than those of {stamp}")
    if oracle.model.updates_on_workers and not (
        state.values is not None and oracle.has_chunk(stamp, slice(None), [truth.updates], list(state.values))
    ):
        raise Violation(kind, f"a worker's weights or momentum are not those of {stamp}")
