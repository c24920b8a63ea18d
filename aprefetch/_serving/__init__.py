"""`Batcher` and `Channel`: sources that others push into."""
