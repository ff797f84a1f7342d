"""The layer engine: `graph` checks a model, `devices` opens a CPU or a GPU, and `execute` runs the model."""
