"""Carry a batch from one process to another."""
