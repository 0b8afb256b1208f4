"""The models that are written in the contract's ops."""
