"""Memory that all workers share: `Cache` and `SharedList`."""
