"""Carries out MIDPLAN_CHAOS rules: the faults that can only be staged from inside the runner."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress

import grpc
import structlog

from midplan.runner.chaos import START, Rule
from midplan.runner.failures import StatusError, StoppingError
from midplan.runner.interceptors import Call, Interceptor
from midplan.runner.jobs import is_set_within, wait_for_any

log = structlog.get_logger()

_SIGKILL_EXIT_CODE = 137


class ChaosInterceptor(Interceptor):
    def __init__(self, rules: Sequence[Rule], stopping: asyncio.Event) -> None:
        self._rules = rules
        self._hits_left = [rule.count for rule in rules]
        self._stopping = stopping
        self._resumed = asyncio.Event()

    async def delay_start(self) -> None:
        while rule := self._next_rule(START):
            _log_fired(rule)
            await is_set_within(self._stopping, rule.duration)

    def resume(self) -> None:
        """Sends the replies that are paused now. A later reply can still be paused."""
        self._resumed.set()
        self._resumed = asyncio.Event()

    async def around(self, call: Call) -> object:
        if (rule := self._next_rule(call.method)) is None:
            return await call.proceed()
        match rule.action:
            case "exit":
                asyncio.get_running_loop().call_later(rule.duration, _exit, rule)
                return await call.proceed()
            case "delay" | "hang":
                _log_fired(rule)
                seconds = rule.duration if rule.action == "delay" else None
                if await is_set_within(self._stopping, seconds):
                    raise StoppingError
                return await call.proceed()
            case "drop":
                with suppress(StatusError):
                    await call.proceed()
                _log_fired(rule)
                raise StatusError(grpc.StatusCode.UNAVAILABLE, "MIDPLAN_CHAOS dropped the reply")
            case "pause":
                return await self._run_then_pause(call, rule)
            case code:
                _log_fired(rule)
                raise StatusError(grpc.StatusCode[code.upper()], f"MIDPLAN_CHAOS answered {code}")

    async def _run_then_pause(self, call: Call, rule: Rule) -> object:
        try:
            reply = await call.proceed()
        except StatusError:
            await self._pause(rule)
            raise
        await self._pause(rule)
        return reply

    async def _pause(self, rule: Rule) -> None:
        resumed = self._resumed
        _log_fired(rule)
        await wait_for_any(resumed, self._stopping)
        if not resumed.is_set():
            raise StoppingError

    def _next_rule(self, method: str) -> Rule | None:
        for index, rule in enumerate(self._rules):
            if rule.method == method and self._hits_left[index]:
                self._hits_left[index] -= 1
                return rule
        return None


def _log_fired(rule: Rule) -> None:
    log.warning("chaos.fired", method=rule.method, action=rule.action)


def _exit(rule: Rule) -> None:
    _log_fired(rule)
    os._exit(_SIGKILL_EXIT_CODE)
