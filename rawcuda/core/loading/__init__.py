"""Turns PTX, cubins and fatbins into loaded modules."""
