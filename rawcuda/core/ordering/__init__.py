"""Decides which stream gets a piece of work, and what must stay alive until the work is done."""
