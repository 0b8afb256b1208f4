"""Proves a hardware plugin against the contract, without the chip."""

from engine_conformance._pytest import conformance_test

__all__ = ["conformance_test"]
