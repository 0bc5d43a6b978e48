"""Tests as a user would write them. Attaching to a library cannot be undone, so they run in a child."""
