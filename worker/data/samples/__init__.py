"""Samples, whatever file they came from: their table, their classes, and how they are prepared."""
