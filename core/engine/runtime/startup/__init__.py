"""Before any worker starts: reads the model, picks a platform and plans its configuration."""
