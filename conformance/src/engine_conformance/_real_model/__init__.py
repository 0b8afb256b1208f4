"""`--model`: runs a real model on the plugin beside `cpu`, and traces a mismatch to its op."""
