"""The adapter for Lightning. `strategy` is the way in, and `fit` puts the other parts together."""
