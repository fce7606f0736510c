"""A run's log as users take it away: subscribed to, filtered, exported or archived. docs/streams.md is the manual."""

from swe_events.streams.subscription import subscribe

__all__ = ["subscribe"]
