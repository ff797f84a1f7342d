"""The real coordinator, shards and workers, run in virtual time through seeded schedules of faults.

`world` puts a job together; `coordinator`, `members` and `worker` stand in for the shells; `oracle` knows
the right answer. `python -m tests.simulation --help` runs many schedules, or traces one.
"""
