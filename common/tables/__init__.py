"""Embedding tables: rows by int64 key, dealt into buckets that are placed, copied and saved like chunks."""
