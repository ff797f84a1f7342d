"""A server: it holds some chunks of the model, sums the workers' pushes and applies the update."""
