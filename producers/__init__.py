"""Services that feed the trainer."""
