"""What is built on the model: chat, summaries and inspection."""
