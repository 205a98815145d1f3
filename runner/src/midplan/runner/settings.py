"""The runner's flags and variables, checked before anything starts."""

import argparse
import ipaddress
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from midplan.base.errors import UsageError
from midplan.base.variables import refuse_unknown
from midplan.runner.chaos import Rule, parse_chaos

# gRPC takes its timers as 32-bit counts of milliseconds.
_MAX_SECONDS = 2_000_000


@dataclass(frozen=True)
class Keepalive:
    time: float
    timeout: float


@dataclass(frozen=True)
class Settings:
    address: str
    tls_dir: Path
    work_dir: Path
    keepalive: Keepalive | None
    chaos: tuple[Rule, ...]
    tofu: str


def read_settings(argv: Sequence[str], env: Mapping[str, str]) -> Settings:
    flags = _parser().parse_args(argv)
    refuse_unknown(env)
    chaos = _chaos(env)
    timers = (flags.keepalive_time, flags.keepalive_timeout)
    if timers.count(None) == 1:
        raise UsageError("give both --keepalive-time and --keepalive-timeout, or neither")
    if (tofu := shutil.which("tofu", path=env.get("PATH"))) is None:
        raise UsageError("there is no tofu on PATH. Install OpenTofu, or add its folder to PATH")
    return Settings(
        address=f"{flags.host}:{flags.port}",
        tls_dir=flags.tls_dir,
        work_dir=flags.work_dir.absolute(),
        keepalive=None if None in timers else Keepalive(*timers),
        chaos=chaos,
        tofu=str(Path(tofu).absolute()),
    )


def _chaos(env: Mapping[str, str]) -> tuple[Rule, ...]:
    text = env.get("MIDPLAN_CHAOS", "")
    if text.strip() and env.get("MIDPLAN_ALLOW_CHAOS", "").strip().lower() not in ("true", "1"):
        raise UsageError(
            "MIDPLAN_CHAOS is set, but chaos is not allowed here. "
            "Unset it, or on a test cluster set MIDPLAN_ALLOW_CHAOS=true"
        )
    return parse_chaos(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="midplan-runner",
        description="Runs OpenTofu for the midplan controller, over gRPC with mutual TLS.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--host", required=True, type=_host, metavar="IP", help="the address to listen on")
    add("--port", required=True, type=_port, metavar="N", help="the port to listen on")
    add("--tls-dir", required=True, type=Path, metavar="DIR", help="has ca.crt, tls.crt, tls.key")
    add("--work-dir", required=True, type=Path, metavar="DIR", help="where the runner may write")
    add("--keepalive-time", type=_seconds, metavar="SECONDS", help="ping a client this often")
    add("--keepalive-timeout", type=_seconds, metavar="SECONDS", help="wait this long for a pong")
    return parser


def _host(text: str) -> str:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IP address") from None
    return f"[{address}]" if address.version == 6 else str(address)


def _port(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 5 and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0.001 <= float(text) <= _MAX_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.001 to {_MAX_SECONDS}")
