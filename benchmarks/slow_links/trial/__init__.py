"""Local steps simulated in one process, which is how their defaults were chosen."""
