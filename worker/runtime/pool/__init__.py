"""A pool: the workers of one host that sum their gradients in each other's GPU memory."""
