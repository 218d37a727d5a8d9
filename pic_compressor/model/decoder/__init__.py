"""Loading a frozen decoder, running it over text and memory, and generating."""
