"""Fits a model to a platform: what the plugin has no op for is built from what it has."""
