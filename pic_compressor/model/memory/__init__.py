"""The `Memory` type, its quantisation, its shrinking and its file."""
