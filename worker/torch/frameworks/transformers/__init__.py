"""The adapter for Hugging Face's `Trainer` and its subclasses."""
