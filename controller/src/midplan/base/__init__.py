"""This package holds plumbing that every midplan program shares. It is not public API."""
