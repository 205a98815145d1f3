"""`midplan init`: watches one ordinary run of a resource, and writes a target file from it.

`draft` reads the options, `learn` starts the operator, and `observe` and `calls` record the run.
`facts` and `infer` draw the conclusions, and `write` makes the text.
"""
