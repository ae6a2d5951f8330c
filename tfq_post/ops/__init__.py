"""What each op and each runtime can do, as data."""
