"""The steps of one run, which `pipeline` strings together."""
