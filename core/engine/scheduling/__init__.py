"""The one scheduler, with its KV blocks and prefix cache. There is no torch in it."""
