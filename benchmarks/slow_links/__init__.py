"""A language model on four hosts with slow links: its loss, its time, and the trial behind the defaults."""
