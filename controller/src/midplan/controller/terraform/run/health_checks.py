"""`healthChecks`: after an Apply, the object is not Ready until these endpoints have answered."""

import asyncio
from urllib.parse import urlsplit

import aiohttp

from midplan.base.durations import parse_duration
from midplan.kube import Client

from ..prerequisites.references import References
from ..resource.spec import HealthCheck
from ..resource.templates import MissingValue, render
from ..resource.writer import StatusWriter


async def run_health_checks(kube: Client, writer: StatusWriter) -> None:
    """Writes the result. The outputs come from their Secret, so a retry needs no new run."""
    spec, outputs = writer.tf.spec, {}
    if secret := spec.write_outputs_to_secret:
        data = await References(kube, writer.tf).read("Secret", secret.name) or {}
        outputs = {key: value.decode(errors="replace") for key, value in data.items()}
    problems = await asyncio.gather(*(_problem(check, outputs) for check in spec.health_checks))
    message = " ".join(
        f"The health check {check.name} failed: {problem}."
        for check, problem in zip(spec.health_checks, problems, strict=True)
        if problem
    )
    if message:
        writer.warn("HealthChecksFailed", message)
    await writer.write(writer.next.unhealthy(message) if message else writer.next.healthy())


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
