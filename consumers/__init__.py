"""Services that act on the streams."""
