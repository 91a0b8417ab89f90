"""Maintenance commands, which run only in a checkout. Most have a `make` target."""
