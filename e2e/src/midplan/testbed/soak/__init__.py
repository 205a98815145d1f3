"""A seeded storm of faults over many objects, after which all must be well."""
