"""`midplan init`: watches one ordinary run of a resource, and writes a target file from it."""
