"""From the user's data to samples, and from samples to statistics."""
