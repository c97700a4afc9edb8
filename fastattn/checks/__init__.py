"""Argument validation. A bad argument raises ValueError or TypeError that names it."""
