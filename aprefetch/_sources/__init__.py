"""The only code that touches a user's source: one adapter per kind, and worker supervision."""
