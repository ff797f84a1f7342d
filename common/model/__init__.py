"""A model as the protocol sees it: its tensors, and how they are cut into chunks."""
