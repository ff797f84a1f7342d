"""Trains a Lightning script in a pscluster job; under plain `python`, alone.

trainer = lightning.Trainer(strategy=pscluster.lightning.Strategy())
"""

from pscluster.worker.torch.frameworks.lightning.strategy import Strategy

__all__ = ["Strategy"]
