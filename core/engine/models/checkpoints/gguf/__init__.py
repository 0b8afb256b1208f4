"""GGUF, the format of llama.cpp: one file with the configuration, tokenizer and weights."""
