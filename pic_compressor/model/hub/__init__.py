"""Saving, loading and uploading checkpoints, with their cards."""
