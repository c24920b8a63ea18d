"""Walk, measure, snapshot, split and pack nested batches."""
