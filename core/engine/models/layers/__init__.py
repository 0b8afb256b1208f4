"""The layers that families share. Each is plain settings, whose `build` gives a function."""
