"""Any other decoder, on transformers' own class."""
