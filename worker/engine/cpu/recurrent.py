"""The GRU's steps on the CPU. NumPy has vector code for exp and tanh, which Numba lacks."""

import numpy as np

from pscluster.worker.engine.base.operations import GruArrays
from pscluster.worker.engine.base.shapes import Array


class CpuRecurrence:
    def gru(self, gru: GruArrays, input_bias: Array | None, state_bias: Array | None, states: Array) -> None:
        weight, gates, before, recurrent, work = gru
        units = weight.shape[1]
        if input_bias is not None:
            gates += input_bias
        before[:, 0] = 0
        for step in range(gates.shape[1]):
            old = before[:, step]
            switches, candidate = gates[:, step, : 2 * units], gates[:, step, 2 * units :]
            np.matmul(old, weight.T, out=work)
            if state_bias is not None:
                work += state_bias
            switches += work[:, : 2 * units]
            np.exp(np.negative(switches, out=switches), out=switches)
            switches += 1
            np.reciprocal(switches, out=switches)
            recurrent[:, step] = term = work[:, 2 * units :]
            term *= switches[:, :units]
            candidate += term
            np.tanh(candidate, out=candidate)
            new = np.subtract(old, candidate, out=states[:, step])
            new *= switches[:, units:]
            new += candidate
            before[:, step + 1 : step + 2] = new[:, None]

    def gru_gradient(self, gru: GruArrays, dstates: Array, dhidden: Array) -> None:
        weight, gates, before, recurrent, work = gru
        units = weight.shape[1]
        carried, through, term = work.reshape(3, -1, units)
        carried.fill(0)
        for step in reversed(range(gates.shape[1])):
            reset, update, candidate = np.split(gates[:, step], 3, axis=1)
            dreset, dupdate, drecurrent = np.split(dhidden[:, step], 3, axis=1)
            carried += dstates[:, step]
            np.multiply(np.subtract(1, update, out=term), carried, out=term)
            np.multiply(np.subtract(before[:, step], candidate, out=dupdate), update, out=dupdate)
            dupdate *= term
            carried *= update
            np.subtract(1, np.square(candidate, out=candidate), out=candidate)
            candidate *= term
            np.multiply(candidate, reset, out=drecurrent)
            np.multiply(np.subtract(1, reset, out=dreset), drecurrent, out=dreset)
            dreset *= recurrent[:, step]
            reset[...], update[...] = dreset, dupdate
            carried += np.matmul(dhidden[:, step], weight, out=through)
