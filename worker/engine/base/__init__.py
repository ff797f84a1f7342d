"""What layers and devices both build on: shapes, seeds, and the operations that a device must offer."""
