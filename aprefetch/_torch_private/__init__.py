"""Every use of the private API of PyTorch and torchdata."""
