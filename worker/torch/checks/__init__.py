"""What a script may do that would give another model than one process's, and how that is noticed."""
