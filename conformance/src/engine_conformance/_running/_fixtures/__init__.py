"""Starts a plugin's worker, drives it as core would, and compares its results."""
