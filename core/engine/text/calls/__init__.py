"""Tool calls: how models write them, how to read them, and how to force them."""
