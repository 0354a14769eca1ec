"""Profiles, which measure on a GPU and replay a record elsewhere, and their charts."""
