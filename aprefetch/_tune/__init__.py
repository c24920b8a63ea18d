"""Measure DataLoader settings, and pick the best."""
