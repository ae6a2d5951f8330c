"""Checking the written bytes, and telling the user what was found."""
