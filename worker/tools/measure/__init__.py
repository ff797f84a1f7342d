"""The time and the memory that a model takes, for `ps-model time` and `ps-model memory`."""
