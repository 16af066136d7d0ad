"""The checkpoint format, and saving, restoring and exporting checkpoints."""
