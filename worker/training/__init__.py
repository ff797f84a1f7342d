"""What every training loop shares: which samples fall to a worker, and how a step proceeds."""
