"""`healthChecks`: after an Apply, the object is not Ready until these endpoints have answered."""

import asyncio
from collections.abc import Sequence
from urllib.parse import urlsplit

import aiohttp

from midplan.base.durations import parse_duration
from midplan.proto.v1.runner_pb2 import Output

from ..resource.spec import HealthCheck
from ..resource.templates import MissingValue, render
from ..resource.transitions import Failed
from ..resource.writer import StatusWriter
from .publish import outputs_as_text

CONDITION = "HealthCheck"


async def require_healthy(writer: StatusWriter, outputs: Sequence[Output]) -> None:
    """Checks that have passed are repeated only after the next Apply, or an edit to the spec."""
    tf, last = writer.tf, writer.status.condition(CONDITION)
    if not tf.spec.health_checks or tf.spec.destroy or tf.deleting:
        writer.status = writer.next.without_condition(CONDITION)
        return
    if last and last.status == "True" and last.observed_generation == tf.metadata.generation:
        return
    data = outputs_as_text(tf.spec, outputs)
    for check in tf.spec.health_checks:
        if problem := await _problem(check, data):
            message = f"The health check {check.name} failed: {problem}."
            writer.status = writer.next.condition(CONDITION, "False", "HealthChecksFailed", message)
            raise Failed("HealthChecksFailed", message)
    message = "Health checks succeeded"
    writer.status = writer.next.condition(CONDITION, "True", "HealthChecksSucceed", message)


async def _problem(check: HealthCheck, data: dict[str, str]) -> str:
    """The text never quotes the address or the response, since outputs may be secret."""
    try:
        async with asyncio.timeout(parse_duration(check.timeout)):
            if check.type == "tcp":
                await _connect(render(check.address, data, []))
                return ""
            status = await _get(render(check.url, data, []))
            return "" if 200 <= status < 400 else f"it answered HTTP {status}"
    except MissingValue as missing:
        return f"{missing} is not a key that writeOutputsToSecret writes"
    except TimeoutError:
        return f"no answer within {check.timeout}"
    except (ValueError, aiohttp.NonHttpUrlClientError):
        return "its address is not HOST:PORT" if check.type == "tcp" else "its URL is not valid"
    except (OSError, aiohttp.ClientError) as error:
        return f"could not connect ({type(error).__name__})"


async def _connect(address: str) -> None:
    parts = urlsplit(f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError
    _, connection = await asyncio.open_connection(parts.hostname, parts.port)
    connection.close()


async def _get(url: str) -> int:
    async with aiohttp.ClientSession(trust_env=True) as session, session.get(url) as response:
        return response.status
