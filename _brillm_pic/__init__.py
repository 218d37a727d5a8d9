"""What both models' packages need, and neither's remote code does. It is private, and imports neither of them."""
