"""Finding the installed platforms, and choosing one."""
