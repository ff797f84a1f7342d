"""What simulated workers do between their own steps: push a fragment's change, and merge the reply."""

from typing import NamedTuple

import torch

from benchmarks.slow_links.trial.codecs import CODECS, RUN


class Method(NamedTuple):
    period: int = 16
    """0 leaves each worker alone, and the first one's weights are the model."""
    fragments: int = 4
    delay: int | None = None
    """Steps from a push to its merge. By default a reply is merged when the next fragment leaves."""
    zeta: float = 1
    eta: float = 0.5
    codec: str = "none"
    reply_codec: str | None = None
    residual: str = "apart"
    """What the codec missed stays `apart` from the worker's weights, in its `own` weights, or in `both`."""
    decay: float = 1
    reply_decay: float = 1
    """These are the parts of a worker's and of the servers' residual that are kept."""
    pickers: bool = False
    """Takes each value's mean over only those workers that sent it."""
    blend: float | None = None
    """Merges as torchft does: this part of the worker's weights, and the rest from the anchor."""
    reset: bool = False
    """Clears the momentum of the workers' SGD after each period."""


class Fragment:
    """Holds one fragment's state on all workers and on the servers. `own` has a row for each worker."""

    def __init__(self, method, own, anchor, exact):
        self.method, self.own, self.anchor, self.exact = method, own, anchor, exact
        self.velocity, self.missed = torch.zeros_like(own), torch.zeros_like(own)
        self.reply_missed = torch.zeros_like(anchor)
        self.due = self.reply = self.taken = None

    def packed(self, values, codec):
        sent = CODECS[codec](values.view(-1, RUN)).view_as(values)
        return torch.where(self.exact, values, sent) if codec != "none" else sent

    def push(self):
        m = self.method
        change = self.own - self.anchor
        if m.residual == "both":
            change -= self.missed
        torch.add(change, self.velocity, alpha=m.eta, out=self.velocity)
        wanted = change.add(self.velocity, alpha=m.eta).mul_(m.zeta)
        if m.residual != "own":
            wanted.add_(self.missed, alpha=m.decay)
        sent = self.packed(wanted, m.codec)
        missed = wanted.sub_(sent)
        if m.residual == "own":
            part = m.decay / (m.zeta * (1 + m.eta))
            change.sub_(missed, alpha=part)
            self.velocity.sub_(missed, alpha=part)
        else:
            if m.residual == "both":
                change.add_(self.missed).sub_(missed)
            self.missed = missed
        mean = sent.sum(0) / (sent != 0).sum(0).clamp_min(1) if m.pickers else sent.mean(0)
        mean.add_(self.reply_missed, alpha=m.reply_decay)
        self.reply, self.taken = self.packed(mean, m.reply_codec or m.codec), change
        self.reply_missed = mean.sub_(self.reply)

    def merge(self):
        self.anchor += self.reply
        if self.method.blend is None:
            self.own.add_(self.reply).sub_(self.taken)
        else:
            self.own.lerp_(self.anchor, 1 - self.method.blend)
        self.due = None


class Team:
    """Runs one method's schedule over its workers' weights. `exact` marks the values that no codec packs."""

    def __init__(self, method, own, exact):
        self.method, self.own = method, own
        self.anchor = own[0].clone() if method.period else own[0]
        cuts = [len(exact) // RUN * p // method.fragments * RUN for p in range(method.fragments + 1)]
        parts = [slice(*cuts[p : p + 2]) for p in range(method.fragments) if method.period]
        self.fragments = [Fragment(method, own[:, part], self.anchor[part], exact[part]) for part in parts]

    def after(self, steps):
        m = self.method
        for p, fragment in enumerate(self.fragments):
            if fragment.due == steps:
                fragment.merge()
            if steps % m.period == (p + 1) * m.period // m.fragments % m.period:
                fragment.push()
                fragment.due = steps + (max(m.period // m.fragments, 1) if m.delay is None else m.delay)
                if fragment.due == steps:
                    fragment.merge()

    def flushed(self):
        """Returns the model after a last exchange of plain weights, which adds no momentum."""
        return self.own.mean(0) if self.method.period else self.anchor
