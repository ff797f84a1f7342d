"""One host's supervisor, which starts the members, restarts them, and never outlives them."""
