"""`/v1/completions` and `/v1/chat/completions`. Responses and Messages build on the second."""
