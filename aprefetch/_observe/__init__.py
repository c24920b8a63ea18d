"""Time the stages, and explain the timings."""
