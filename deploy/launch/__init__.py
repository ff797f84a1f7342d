"""`ps-launch`: checking a job, starting it, and following it to its end."""
