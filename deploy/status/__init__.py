"""Reading a running job's status from outside, and showing it in a terminal."""
