"""Where a step's gradient goes: to the servers and back, or into a lone worker's own optimiser."""
