"""The GPU backend: compiled layers, a Triton kernel over pages, and CUDA graphs that are kept between calls."""
