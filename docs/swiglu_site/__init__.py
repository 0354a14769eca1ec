"""Sphinx extensions that add to the pages what a reader without a running notebook would miss."""
