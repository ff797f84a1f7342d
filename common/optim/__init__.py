"""The update rules and rate schedules, and the CPU kernels that apply them."""
