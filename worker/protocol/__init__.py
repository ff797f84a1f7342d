"""A worker's side of the protocol, as state machines with no socket and no thread."""
