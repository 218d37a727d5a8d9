"""Templates, tokens, segments and images: what is made of the input before any model runs."""
