"""The worker processes, and the sockets and slots that lead to them."""
