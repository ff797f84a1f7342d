"""The parts of `ps-model` and `ps-data` that run in the command's own process."""
