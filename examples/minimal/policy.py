"""The controller and the worker share this, because the worker must allow the pings."""

from midplan.link import Keepalive, Policy

# The preset turns waitForReady off and the pod watch on. Its timers are shortened for a demo.
POLICY = Policy.preset(
    "hardened",
    keepalive=Keepalive(time="2s", timeout="6s"),  # Ends a call to a frozen or cut-off worker.
    default_deadline="20s",  # Ends a call to a stuck handler, which still answers pings.
)
