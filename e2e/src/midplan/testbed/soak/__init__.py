"""A soak injects a seeded schedule of faults into many objects, and checks that all recover."""
