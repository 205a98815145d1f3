"""Turns a target file, which describes another project's operator, into a Target.

`file/` reads the file. `install` puts the operator on the cluster, and `sandbox` gives it work.
`operator` watches it, `evidence` turns what is seen into a timeline, and `probes` tests whether it
is wedged.
"""

from midplan.testbed.external.target import load_target

__all__ = ["load_target"]
