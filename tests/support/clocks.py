class Clock:
    """Stands still until a test adds to `now`."""

    now = 1_800_000_000.0

    def __call__(self):
        return self.now
