"""How bytes get from one member to another: authenticated sockets, and shared memory within a host."""
