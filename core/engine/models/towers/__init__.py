"""transformers' image processors and vision towers. Only the image process imports these."""
