"""A worker's requests for rows, as a state machine; and to which server each key belongs."""

from collections.abc import Sequence

import numpy as np

from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.view import View
from pscluster.common.tables import kernels
from pscluster.common.tables.frames import Frames, one_array, to_frames
from pscluster.common.tables.gradient import Gradient
from pscluster.common.tables.terms import Keys, initial_rows, width
from pscluster.worker.protocol.events import Answered, Question, Scan


class Spread:
    """Knows which server is the primary of each key in one view."""

    def __init__(self, view: View) -> None:
        self.view, self.servers = view, view.primaries
        self._owners = np.array([self.servers.index(view.owners(b)[0]) for b in range(len(view.placement))])

    def split(self, keys: Sequence[Keys]) -> list[list[Keys]]:
        """Returns, for each server and table, the positions in `keys` of the keys that the server has."""
        if len(self.servers) == 1:
            return [[np.arange(len(own)) for own in keys]]
        owners = [self._owners[kernels.buckets_of(own, len(self._owners))] for own in keys]
        return [[np.flatnonzero(own == index) for own in owners] for index in range(len(self.servers))]

    def push(self, step: int, weight: float, gradient: Gradient) -> list[Send]:
        """Returns one push for each primary. It waits for every worker, so one with no keys is sent too."""
        parts = map(gradient.take, self.split([rows.keys for rows in gradient.rows]))
        return [
            Send(server, m.PushRows(self.view.number, step, weight, part.counts, part.options), part.frames())
            for server, part in zip(self.servers, parts, strict=True)
        ]


class Lookups:
    """Owns the one open question, and gathers its answer from the servers. `Worker` calls it.

    After a view change the question is asked again, so that a script's evaluation gets sound rows.
    In sync mode no server steps before this worker's push, so the rows are of the version that it has.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._spread: Spread | None = None
        self._question: Question | None = None
        self._ticket = 0
        self._places: dict[str, list[Keys]] = {}
        self._answer = Answered([])

    def enter(self, view: View | None) -> list[Send]:
        """Asks the open question again. None means that the job starts afresh, so all rows are initial."""
        self._spread = Spread(view) if view else None
        return [] if self._question is None else self.ask(self._question)

    def ask(self, question: Question) -> list[Send]:
        tables, spread = self._model.tables, self._spread
        self._question, self._ticket, self._places = question, self._ticket + 1, {}
        if isinstance(question, Scan):
            self._answer = Answered(
                [np.empty((0, width(tables[question.table], with_state=False)), np.float32)]
            )
            if spread is None:
                return []
            server = spread.view.owners(question.bucket)[0]
            self._places[server] = []
            scan = m.Scan(spread.view.number, self._ticket, question.bucket, question.table, question.start)
            return [Send(server, scan)]
        pairs = list(zip(tables, question, strict=True))
        if spread is None:
            self._answer = Answered([initial_rows(table, self._model.seed, keys) for table, keys in pairs])
            return []
        self._answer, sends = Answered([np.empty((len(k), table.dim), np.float32) for table, k in pairs]), []
        for server, places in zip(spread.servers, spread.split(question), strict=True):
            if any(counts := tuple(map(len, places))):
                self._places[server] = places
                keys = to_frames(keys.take(own) for keys, own in zip(question, places, strict=True))
                sends.append(Send(server, m.Lookup(spread.view.number, self._ticket, counts), keys))
        return sends

    def handle(self, sender: str, reply: m.Rows, arrays: Sequence[Floats]) -> None:
        if reply.ticket != self._ticket:
            return  # It has been asked again since.
        if sender not in self._places:
            raise Refused("rows that were not asked for")
        found = self._answer.rows
        if isinstance(self._question, Scan):
            self._answer = Answered([one_array(arrays, reply.count, found[0].shape[1])], reply.following)
        else:
            frames, places = Frames(arrays), self._places[sender]
            parts = [frames.rows(len(own), out.shape[1]) for own, out in zip(places, found, strict=True)]
            frames.end()
            for index, (own, part) in enumerate(zip(places, parts, strict=True)):
                if len(own) == len(found[index]) and part.flags.writeable:
                    found[index] = part
                elif len(own):
                    kernels.put_rows(found[index], own, part)
        del self._places[sender]

    def take(self) -> Answered | None:
        """Returns the answer, once, when it is complete."""
        if self._question is None or self._places:
            return None
        answer, self._question, self._answer = self._answer, None, Answered([])
        return answer
