"""Models that give a vector for each input: embedders, rerankers and classifiers."""
