"""The corrective loop, its rules and its record."""
