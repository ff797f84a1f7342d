"""Other machines: the file that lists them, the checks before a job, and the processes started there."""
