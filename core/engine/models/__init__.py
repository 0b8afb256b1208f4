"""Each model family once, and the loading of checkpoints."""
