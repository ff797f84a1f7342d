"""What this machine offers a process: GPUs, cores and memory."""
