"""Deals out the batches of a script's `job.evaluate`, and gives every worker the same totals."""

from collections import Counter

from pscluster.common.protocol.messages import Assignment, Evaluate, Refused
from pscluster.common.protocol.totals import add_up

REMEMBERED = 16
MAX_BATCHES = 1 << 24


class Evaluations:
    """Owns the sums of the latest evaluations. It knows nothing of views, and never waits for a worker.

    Once every batch has been dealt, the unfinished ones are dealt again, and the first result counts. So a
    worker that dies, is slow or never makes the call holds up nobody.
    """

    def __init__(self) -> None:
        self._sums: dict[str, dict[int, dict[str, float]]] = {}
        self._dealt: dict[str, Counter[int]] = {}
        self._texts: dict[str, str] = {}

    def answer(self, request: Evaluate) -> Assignment:
        if request.batches > MAX_BATCHES:
            raise Refused(f"an evaluation of over {MAX_BATCHES} batches")
        if any(batch >= request.batches for batch in request.sums):
            raise Refused("the sums of a batch that does not exist")
        key = request.key
        sums, dealt = self._sums.setdefault(key, {}), self._dealt.setdefault(key, Counter())
        self._texts[key] = self._texts.get(key) or request.text
        for old in list(self._sums)[:-REMEMBERED]:
            del self._sums[old], self._dealt[old], self._texts[old]
        for batch, own in request.sums.items():
            sums.setdefault(batch, own)
        if missing := [batch for batch in range(request.batches) if batch not in sums]:
            # Whoever has a batch already works forwards, so it is dealt again from the back.
            fresh = [batch for batch in missing if not dealt[batch]]
            batches = fresh[: request.wanted] or [min(reversed(missing), key=dealt.__getitem__)]
            dealt.update(batches)
            return Assignment(key, tuple(batches), {})
        return Assignment(key, (), add_up(sums), self._texts[key])
