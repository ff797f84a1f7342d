"""The adapter for Accelerate, where the script owns the loop.

The loop's body runs once for each of the loader's batches on every worker, with that worker's part of it. So
whatever the script counts, and whatever depends on that, is as in one process.
"""
