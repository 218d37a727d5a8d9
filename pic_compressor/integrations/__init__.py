"""Memories inside other tools."""
