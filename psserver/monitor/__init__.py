"""What the coordinator tells people: the status, the history of events and curves, and the dashboard."""
