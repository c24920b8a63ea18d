"""From indices to a batch, wherever that runs."""
