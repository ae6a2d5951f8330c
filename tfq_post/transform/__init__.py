"""Passes that edit a graph, one to a file. None of them runs a model."""
