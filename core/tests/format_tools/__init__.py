"""Writes test checkpoints with the tools of each format. `./dev formats` runs it."""
