"""Calibrating and evaluating graders on your own cases."""
