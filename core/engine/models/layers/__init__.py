"""The layers that families share. Each is a dataclass of settings; `build` loads its weights and
returns its forward function."""
