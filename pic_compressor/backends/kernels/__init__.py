"""A decoder's layers compiled for the CPU by Numba. `model/` computes the same in PyTorch, and is their reference."""
