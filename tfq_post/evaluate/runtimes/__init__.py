"""Proving the written file on the runtimes that its target stands for."""
