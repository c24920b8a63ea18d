"""Passes, lanes, routing, the producer and the transfer; `stream` and `fan_out` on top."""
