"""Quantized checkpoints in safetensors files, which config.json describes."""
