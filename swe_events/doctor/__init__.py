"""Checks of what a config depends on, each with its cure."""
