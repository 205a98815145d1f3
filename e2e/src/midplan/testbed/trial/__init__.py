"""A trial takes an operator through its workload, injects one fault, and records the facts.

Every target takes this one path. `run` has the order of things, and `actions` what is done to the
cluster. `signs`, `workers` and `objects` each record one kind of fact.
"""
