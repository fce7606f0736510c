"""Tasks, where they come from, and how an answer to one is scored."""
