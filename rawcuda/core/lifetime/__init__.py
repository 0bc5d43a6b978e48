"""Decides what keeps each driver object alive, and when it is safe to release it."""
