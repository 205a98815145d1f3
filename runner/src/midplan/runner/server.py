"""The gRPC server, from opening its port to a clean stop."""

import asyncio
import os
import signal
from pathlib import Path

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from midplan.base.errors import MidplanError, UsageError
from midplan.proto.v1 import runner_pb2, runner_pb2_grpc
from midplan.runner.chaos_interceptor import ChaosInterceptor
from midplan.runner.environment import tofu_environment
from midplan.runner.interceptors import AuthAndLogInterceptor
from midplan.runner.jobs import Jobs
from midplan.runner.lease import Lease
from midplan.runner.process import adopt_orphans
from midplan.runner.service import Runner
from midplan.runner.settings import Keepalive, Settings

log = structlog.get_logger()

# Once the jobs have stopped, every handler has its answer and needs only this long to send it.
_FLUSH_SECONDS = 2.0
_DRAIN_SECONDS = 60.0
_NEVER_MS = 2**31 - 1


async def serve(settings: Settings) -> int:
    """Returns the exit code."""
    jobs, lease = Jobs(), Lease(os.environ)
    env = _prepare_work_dir(settings.work_dir)
    runner = Runner(settings.tofu, env, settings.work_dir, jobs, lease)
    credentials = _credentials(settings.tls_dir)
    chaos = ChaosInterceptor(settings.chaos, jobs.stopping)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, jobs.stopping.set)
    loop.add_signal_handler(signal.SIGINT, jobs.stopping.set)
    loop.add_signal_handler(signal.SIGUSR1, chaos.resume)
    adopt_orphans()

    await chaos.delay_start()
    if jobs.stopping.is_set():
        return runner_pb2.EXIT_CODE_CLEAN
    interceptors = [AuthAndLogInterceptor(), chaos]
    server = grpc.aio.server(interceptors=interceptors, options=_options(settings.keepalive))
    runner_pb2_grpc.add_RunnerServicer_to_server(runner, server)
    checks = await _add_health(server)
    _listen(server, settings, credentials)
    await server.start()
    log.info("runner.listening", address=settings.address)

    # If the Lease's task crashes, the runner exits, because nothing would stop tofu at a lapse.
    async with asyncio.TaskGroup() as tasks:
        lease_task = tasks.create_task(lease.run())
        await jobs.stopping.wait()
        log.info("runner.stopping")
        # The port stays open only so that a caller can re-attach to a stopping Apply. Otherwise it
        # closes before any call is answered, or a retry would race the shutdown.
        if not runner.has_applies:
            tasks.create_task(server.stop(_DRAIN_SECONDS))
        await checks.enter_graceful_shutdown()
        await runner.stop()
        await server.stop(_FLUSH_SECONDS)  # Of two calls to stop, the shorter grace applies.
        lease_task.cancel()
    log.info("runner.stopped")
    return (
        runner_pb2.EXIT_CODE_STATE_LOST if runner.has_unsaved_state else runner_pb2.EXIT_CODE_CLEAN
    )


def _prepare_work_dir(work_dir: Path) -> dict[str, str]:
    """Returns the environment for tofu."""
    try:
        work_dir.mkdir(parents=True, exist_ok=True)
        if os.access(work_dir, os.W_OK):
            return tofu_environment(os.environ, work_dir)
        cause = "it is not writable"
    except OSError as error:
        cause = str(error.strerror)
    raise UsageError(f"cannot use --work-dir {work_dir}: {cause}. Name a writable folder")


def _credentials(folder: Path) -> grpc.ServerCredentials:
    try:
        authority, certificate, key = (
            (folder / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key")
        )
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename}: {error.strerror}. "
            "--tls-dir must hold ca.crt, tls.crt and tls.key"
        ) from None
    if b"-----BEGIN CERTIFICATE-----" not in authority:
        raise UsageError(f"{folder / 'ca.crt'} holds no certificate. Put the CA's there, in PEM")
    return grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)


def _options(keepalive: Keepalive | None) -> list[tuple[str, int]]:
    options = {
        # With port reuse, two runners could listen on one port, and neither would get an error.
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": 32 << 20,
        # By default a server hangs up on a client that pings during a quiet call.
        "grpc.http2.min_ping_interval_without_data_ms": 0,
        "grpc.http2.max_ping_strikes": 0,
        "grpc.keepalive_time_ms": _NEVER_MS,
    }
    if keepalive:
        options |= {
            "grpc.keepalive_time_ms": round(keepalive.time * 1000),
            "grpc.keepalive_timeout_ms": round(keepalive.timeout * 1000),
            # Without both of these, silence goes unnoticed for about a minute.
            "grpc.http2.ping_timeout_ms": round(keepalive.timeout * 1000),
            "grpc.http2.max_pings_without_data": 0,
        }
    return list(options.items())


async def _add_health(server: grpc.aio.Server) -> "health.aio.HealthServicer":
    checks = health.aio.HealthServicer()
    service = runner_pb2.DESCRIPTOR.services_by_name["Runner"].full_name
    await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    return checks


def _listen(
    server: grpc.aio.Server, settings: Settings, credentials: grpc.ServerCredentials
) -> None:
    try:
        server.add_secure_port(settings.address, credentials)
    except RuntimeError:
        raise MidplanError(
            f"cannot listen on {settings.address}. Check that the address is this machine's and "
            f"is free, and that tls.crt and tls.key in {settings.tls_dir} are a PEM pair"
        ) from None
