"""A run's log as users take it away: filtered, exported or archived."""
