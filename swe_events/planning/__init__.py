"""Working out, without a GPU, how much memory a run needs and how to lay it out."""
