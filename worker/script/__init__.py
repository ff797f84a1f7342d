"""Running a user's own program as a worker, and the `Client` for programs with no framework."""
