"""Trains with Hugging Face's `Trainer`, `Seq2SeqTrainer` or TRL's `SFTTrainer` in a pscluster job.

pscluster.transformers.distribute(trainer).train()
"""

from pscluster.worker.torch.frameworks.transformers.distribute import distribute

__all__ = ["distribute"]
