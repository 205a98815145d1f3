"""Leader election on a Lease as client-go does it, with shorter timers."""

import socket
import time
import uuid

from client import NAMESPACE, api, timestamp

LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
NAME = "5ca1f01d.zoo.midplan.dev"
IDENTITY = f"{socket.gethostname()}_{uuid.uuid4()}"
DURATION, RENEW_DEADLINE, RETRY = 5, 3, 1


class Elector:
    def __init__(self):
        self.seen, self.seen_at = None, 0

    def acquire(self):
        while not self.attempt(RENEW_DEADLINE):
            time.sleep(RETRY)

    def hold(self):
        """Returns when the Lease is lost."""
        while True:
            time.sleep(RETRY)
            deadline = time.monotonic() + RENEW_DEADLINE
            while not self.attempt(deadline - time.monotonic()):
                if time.monotonic() + RETRY >= deadline:
                    return
                time.sleep(RETRY)

    def attempt(self, seconds):
        try:
            return self.claim(seconds / 2)  # it makes two requests
        except Exception as error:
            print(f"ERROR claiming the lease: {error!r}")
            return False

    def claim(self, timeout):
        lease = api("GET", f"{LEASES}/{NAME}", timeout=timeout)
        spec = lease["spec"] if lease else {}
        # A Lease runs out by this process's clock, counted from the last change that it saw.
        if spec != self.seen:
            self.seen, self.seen_at = spec, time.monotonic()
        holder = spec.get("holderIdentity")
        mine = spec | {"holderIdentity": IDENTITY, "leaseDurationSeconds": DURATION}
        mine["renewTime"] = timestamp()
        if holder != IDENTITY:
            if holder and time.monotonic() < self.seen_at + spec["leaseDurationSeconds"]:
                return False
            mine["acquireTime"] = mine["renewTime"]
            mine["leaseTransitions"] = spec.get("leaseTransitions", -1) + 1
        if lease:
            api("PUT", f"{LEASES}/{NAME}", lease | {"spec": mine}, timeout)
        else:
            api("POST", LEASES, {"metadata": {"name": NAME}, "spec": mine}, timeout)
        return True
