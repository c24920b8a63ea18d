"""Queues, producer, transfer stage, shutdown and timings."""
