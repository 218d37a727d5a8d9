"""Replies to many prompts at once, with long content read from cached memories. The server and integrations use it."""
