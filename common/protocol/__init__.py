"""What members say to each other: the messages, their framing, and the views and pushes that they carry."""
