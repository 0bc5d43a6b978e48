"""Builds, updates and launches the graph that a capture makes."""
