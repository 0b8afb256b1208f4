"""Model definitions, each written once over the contract's ops, and checkpoint loading."""
