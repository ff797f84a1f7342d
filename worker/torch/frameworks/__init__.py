"""Adapters for the frameworks that own a training loop. Nothing outside this package imports one."""
