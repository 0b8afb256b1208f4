"""The tier that needs no device and no vendor SDK."""
