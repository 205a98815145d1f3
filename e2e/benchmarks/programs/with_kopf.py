"""One status write on each Widget, with kopf. It adds a write of its own, to track the object."""

import logging
import sys

import kopf

namespace, token = sys.argv[1:]


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, **_: object) -> None:
    settings.posting.enabled = False  # no Events, which the others do not write either


@kopf.on.create("bench.midplan.dev", "v1", "widgets")
async def created(patch: kopf.Patch, **_: object) -> None:
    patch.status["token"] = token


logging.disable(logging.WARNING)
kopf.run(standalone=True, namespaces=[namespace])
