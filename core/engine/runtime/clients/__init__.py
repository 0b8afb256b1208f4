"""How callers run requests and read the output: blocking, on an event loop, or as a library."""
