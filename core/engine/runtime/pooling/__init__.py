"""Embedding, classification and scoring: their inputs, and their step loop."""
