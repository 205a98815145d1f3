"""What a run needs before it can start: its inputs, its dependencies and a free slot."""
