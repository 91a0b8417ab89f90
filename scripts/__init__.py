"""Maintenance commands, each behind a `make` target."""
