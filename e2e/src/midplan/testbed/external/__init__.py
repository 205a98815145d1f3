"""Turns a target file, which describes another project's operator, into a Target.

`file/` reads the file. `install` puts the operator on the cluster, `sandbox` makes and removes what
one trial needs, and `operator` is what that trial sees of it.
"""

from midplan.testbed.external.target import load_target

__all__ = ["load_target"]
