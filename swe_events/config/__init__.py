"""A run's settings: typed, bounded, and importable without torch."""

from swe_events.config.loading import load_config
from swe_events.config.settings import Config

__all__ = ["Config", "load_config"]
