"""A sweep tries each fault at each write that the operator makes when it is unharmed."""
