"""From the images of a request to the input embeddings of its prompt."""
