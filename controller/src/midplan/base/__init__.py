"""Plumbing that every midplan program shares. Not public API."""
