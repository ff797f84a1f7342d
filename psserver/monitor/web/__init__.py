"""The coordinator's read-only status endpoint."""
