"""Writes each Widget's status once, with kopf, which adds a write to track the object."""

import logging
import sys

import kopf

namespace, token = sys.argv[1:]


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, **_: object) -> None:
    settings.posting.enabled = False  # The other programs post no Events either.


@kopf.on.create("bench.midplan.dev", "v1", "widgets")
async def created(patch: kopf.Patch, **_: object) -> None:
    patch.status["token"] = token


logging.disable(logging.WARNING)
kopf.run(standalone=True, namespaces=[namespace])
