"""ProbedPlatform the installed platforms, and choosing one."""
