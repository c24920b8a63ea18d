"""`DataLoader`: order and seeds, our own workers, and concurrent reads."""
