"""Trains a PyTorch model in a pscluster job; under plain `python`, alone.

job = pscluster.torch.join(model, optimizer)
for x, y in job.batches(dataset):
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    job.step(loss=loss)
"""

from pscluster.worker.torch.embedding import Embedding, EmbeddingBag
from pscluster.worker.torch.job import Job
from pscluster.worker.torch.join import join

__all__ = ["Embedding", "EmbeddingBag", "Job", "join"]
