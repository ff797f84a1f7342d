"""A script's loops: how its passes become steps, and how a worker that joins catches up."""
