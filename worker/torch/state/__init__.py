"""What a version of a PyTorch model consists of: its tensors, its optimiser, and the state of its loop."""
