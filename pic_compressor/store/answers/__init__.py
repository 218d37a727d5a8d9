"""Answers that are checked against their source: each shows its evidence, or declines."""
