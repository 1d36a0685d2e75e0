"""Programs that show zerorng at work. Run them from the root of the repository."""
