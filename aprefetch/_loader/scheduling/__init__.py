"""Who makes which batch, and when."""
