"""Which process runs on which host and device, and whether the model fits there."""
