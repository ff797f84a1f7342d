"""Reading a script's dataset: which samples, under which random seeds, and in which process."""
