"""A stand-in for cert-manager. It issues Secrets, injects CAs, and has a webhook that is late."""

import os
import signal
import tempfile
import threading
import time
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from pathlib import Path

from client import NAMESPACE, api, ready_status
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from web import serve, spawn, webhook

GROUP = "/apis/issuer.zoo.midplan.dev/v1"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
probed = threading.Event()


def self_signed(hosts):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=zoo")
    start = datetime.now(UTC) - timedelta(hours=1)
    serial, end = x509.random_serial_number(), start + timedelta(days=90)
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, start, end)
    builder = builder.add_extension(x509.SubjectAlternativeName(map(x509.DNSName, hosts)), False)
    public = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return {"ca.crt": public, "tls.crt": public, "tls.key": private}


def issue(certificate):
    """Returns the CA of the Certificate's Secret."""
    metadata, spec = certificate["metadata"], certificate["spec"]
    secrets = f"/api/v1/namespaces/{metadata['namespace']}/secrets"
    secret = api("GET", f"{secrets}/{spec['secretName']}")
    if not secret:
        data = {
            name: b64encode(pem).decode() for name, pem in self_signed(spec["dnsNames"]).items()
        }
        body = {"metadata": {"name": spec["secretName"]}, "type": "kubernetes.io/tls", "data": data}
        secret = api("POST", secrets, body)
    if "status" not in certificate:
        path = f"{GROUP}/namespaces/{metadata['namespace']}/certificates/{metadata['name']}/status"
        api("PUT", path, certificate | {"status": ready_status(metadata["generation"], "Issued")})
    return secret["data"]["ca.crt"]


def reconcile(own_ca):
    bundles = {f"{NAMESPACE}/issuer": own_ca}
    for certificate in api("GET", f"{GROUP}/certificates")["items"]:
        bundles["{namespace}/{name}".format(**certificate["metadata"])] = issue(certificate)
    for configuration in api("GET", WEBHOOKS)["items"]:
        metadata = configuration["metadata"]
        bundle = bundles.get(metadata.get("annotations", {}).get("cert-manager.io/inject-ca-from"))
        clients = [hook["clientConfig"] for hook in configuration.get("webhooks", [])]
        if bundle and any(client.get("caBundle") != bundle for client in clients):
            for client in clients:
                client["caBundle"] = bundle
            api("PUT", f"{WEBHOOKS}/{metadata['name']}", configuration)


def readiness(request):
    probed.set()
    return 200, "ok"


def serve_webhook_late(files):
    folder = Path(tempfile.mkdtemp())
    for name, pem in files.items():
        (folder / name).write_bytes(pem)
    probed.wait()
    time.sleep(3)
    serve(9443, webhook(lambda spec: spec["dnsNames"], "spec.dnsNames must not be empty"), folder)


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
own = self_signed([f"issuer-webhook.{NAMESPACE}.svc"])
spawn(serve_webhook_late, own)
serve(8081, readiness)
while True:
    try:
        reconcile(b64encode(own["ca.crt"]).decode())
    except Exception as error:
        print(f"ERROR issuing certificates: {error!r}")
    time.sleep(1)
