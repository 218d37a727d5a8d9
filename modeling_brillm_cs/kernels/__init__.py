"""Numba twins of the hot paths. Each is tested against the plain PyTorch code that it stands in for."""
