"""What the local stack is made of: the broker's settings, and pinned downloads."""
