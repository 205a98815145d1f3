"""Turns the checkers' findings into a verdict, with its reasons and advice. It needs no cluster."""
