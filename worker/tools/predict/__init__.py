"""Running a trained model on samples, for `ps-model predict` and `ps-model test`."""
