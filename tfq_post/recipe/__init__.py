"""The recipe: a typed record of every decision that leads to a file."""
