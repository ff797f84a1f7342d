"""Trains a script that is written for Accelerate in a pscluster job; under plain `python`, as ever.

from pscluster.accelerate import Accelerator
"""

from pscluster.worker.torch.frameworks.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
