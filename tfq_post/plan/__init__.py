"""Decisions: the precision and parameters of everything. Nothing here edits a graph."""
