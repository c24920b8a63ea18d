"""What we know of training frameworks. We import none of them, and look at who calls."""
