"""Has llama.cpp, vLLM or MLX decode from even memories."""
