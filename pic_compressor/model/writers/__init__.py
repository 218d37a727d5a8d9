"""One class for each way to write a memory."""
