"""What the tests of Terraform objects share: a few waits, and a stand-in for the cloud."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager

from aiohttp import web

from midplan.chaos.witness import EFFECT
from midplan.controller.terraform.resource.status import TERRAFORMS
from midplan.kube.resources import SECRETS
from midplan.testbed.reference.sandbox import asks_for_approval


async def data_of(sandbox, name):
    secret = await sandbox.kube.find(SECRETS, sandbox.key(name))
    return secret and {k: base64.b64decode(v).decode() for k, v in secret.get("data", {}).items()}


async def gone(sandbox, name, resource=TERRAFORMS):
    async def probe():
        return await sandbox.kube.find(resource, sandbox.key(name)) is None

    await sandbox.stage.eventually(f"{name} to go", probe, 90)


async def delete(sandbox, name):
    await sandbox.kube.delete(TERRAFORMS, sandbox.key(name))
    await gone(sandbox, name)


async def delete_state(sandbox, secret):
    assert await sandbox.kube.delete(SECRETS, sandbox.key(secret))
    await gone(sandbox, secret, SECRETS)


async def pending(sandbox, name, other_than=None):
    tf = await sandbox.until(name, lambda tf: tf.status.plan.pending not in (None, other_than))
    return tf.status.plan.pending


async def approve(sandbox, name):
    tf = await sandbox.until(name, asks_for_approval)
    await sandbox.edit(name, approvePlan=tf.status.plan.pending)


async def event_about(sandbox, name, reason):
    def find():
        about = (e for e in sandbox.events.values() if e["involvedObject"]["name"] == name)
        return next((event for event in about if event["reason"] == reason), None)

    return await sandbox.stage.eventually(f"the event {reason} on {name}", find)


class Cloud:
    """Provisioners append words to its log, over HTTP so that pods on kind can too."""

    def __init__(self):
        self.url, self.log = "", []
        self.hold_at, self.holding = None, asyncio.Event()

    def resource(self, name, body="", on_destroy=None):
        """Returns a resource that appends its name, and `on_destroy` or else -NAME when it goes."""
        words = {"create": name, "destroy": on_destroy or f"-{name}"}
        provisioners = (
            f"""provisioner "local-exec" {{
              when        = {when}
              interpreter = ["python3", "-S", "-c"]
              command     = {json.dumps(EFFECT)}
              environment = {{ URL = "{self.url}/{word}" }}
            }}\n"""
            for when, word in words.items()
        )
        return f'resource "terraform_data" "{name}" {{\n{body}\n{"".join(provisioners)}}}\n'

    async def handle(self, request):
        self.log.append(word := request.path.removeprefix("/"))
        if word == self.hold_at and not self.holding.is_set():
            self.holding.set()
            await asyncio.Event().wait()
        return web.Response()


@asynccontextmanager
async def open_cloud(cluster):
    cloud = Cloud()
    server = web.ServerRunner(web.Server(cloud.handle, access_log=None), shutdown_timeout=0.1)
    await server.setup()
    try:
        await web.TCPSite(server, cluster.host_address, 0).start()
        cloud.url = f"http://{cluster.advertised_address}:{server.addresses[0][1]}"
        yield cloud
    finally:
        await server.cleanup()
