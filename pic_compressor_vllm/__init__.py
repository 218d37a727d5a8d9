"""Runs inside vLLM, whose environment has other versions of our dependencies. So it imports nothing else of ours."""
