"""`engine-conformance families`: the rung on which each family of models runs on a plugin."""
