"""Running a graph on a device: its memory plan, its passes and their figures."""
