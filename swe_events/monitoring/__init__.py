"""What the monitor knows and shows. It needs no torch."""
