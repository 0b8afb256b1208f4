"""Embeddings, scores, reranking and classes, in the shapes of vLLM's routes."""
