"""What an experiment records, and how that is judged. None of it needs a cluster."""
