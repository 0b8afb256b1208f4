"""Has each format's own tools write checkpoints. `./dev formats` runs it, and then by_makers.py."""
