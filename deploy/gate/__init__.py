"""The gate: the one port through which machines outside a job's network take part in it."""
