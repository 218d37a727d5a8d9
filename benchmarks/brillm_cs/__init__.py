"""Benchmarks of BriLLM-CS. Run each as `python -m benchmarks.brillm_cs.NAME`."""
