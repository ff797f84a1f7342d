"""The parts of `ps-model` that choose devices and start processes. The rest is in `worker.tools`."""
