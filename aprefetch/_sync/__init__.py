"""Waiting, threads, fork and exit. Nothing here knows about batches."""
