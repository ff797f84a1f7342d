"""Overlapped local steps: each worker trains a copy of the model, and rounds of exchange run behind that."""
