"""Proves a hardware plugin against the contract, without the chip."""
