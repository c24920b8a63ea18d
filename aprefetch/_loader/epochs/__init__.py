"""What to read, and how far we are."""
