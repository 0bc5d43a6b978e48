"""Copies and fills memory of any layout."""
