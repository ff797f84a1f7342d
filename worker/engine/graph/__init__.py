"""From a job's list of layers to a checked graph with its tensors and first values."""
