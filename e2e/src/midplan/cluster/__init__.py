"""The clusters that experiments run on. `local`, `kind` and `existing` implement `interface`."""
