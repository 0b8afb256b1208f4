"""Op lowering: an op that a plugin lacks is built from those that it has.

The docs call the four ways to do so the rungs of a ladder, the best first: see `Rung`.
"""
