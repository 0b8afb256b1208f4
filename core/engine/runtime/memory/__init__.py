"""What a model will take on each device, and what to do if that is too much."""
