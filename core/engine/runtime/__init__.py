"""The running engine: its start, its step loop, and the executors that hold the workers."""
