"""The cache, its pages, and attention over them."""
