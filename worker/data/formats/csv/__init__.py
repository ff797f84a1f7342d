"""Reads CSV files as people save them, with titles, headers, decimal commas and class names."""
