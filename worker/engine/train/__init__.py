"""Training a job's layers as a worker: batches, evaluation, and the exchange with a GPU."""
