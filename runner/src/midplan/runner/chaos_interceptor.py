"""Carries out MIDPLAN_CHAOS rules: the faults that can only be staged from inside the runner."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress

import grpc
import structlog

from midplan.runner.chaos import START, Rule
from midplan.runner.failures import StatusError, StoppingError
from midplan.runner.interceptor import Call, Interceptor
from midplan.runner.jobs import either, is_set_within

log = structlog.get_logger()

_AS_IF_KILLED = 137


class ChaosInterceptor(Interceptor):
    def __init__(self, rules: Sequence[Rule], stopping: asyncio.Event) -> None:
        self._rules = rules
        self._hits_left = [rule.count for rule in rules]
        self._stopping = stopping
        self._resumed = asyncio.Event()

    async def delay_start(self) -> None:
        while rule := self._take(START):
            _fired(rule)
            await is_set_within(self._stopping, rule.duration)

    def resume(self) -> None:
        """Lets go the replies that are paused now, and no later ones."""
        self._resumed.set()
        self._resumed = asyncio.Event()

    async def around(self, call: Call) -> object:
        if (rule := self._take(call.method)) is None:
            return await call.proceed()
        match rule.action:
            case "exit":
                asyncio.get_running_loop().call_later(rule.duration, _exit, rule)
                return await call.proceed()
            case "delay" | "hang":
                _fired(rule)
                seconds = rule.duration if rule.action == "delay" else None
                if await is_set_within(self._stopping, seconds):
                    raise StoppingError
                return await call.proceed()
            case "drop":
                with suppress(StatusError):
                    await call.proceed()
                _fired(rule)
                raise StatusError(grpc.StatusCode.UNAVAILABLE, "MIDPLAN_CHAOS dropped the reply")
            case "pause":
                return await self._run_then_pause(call, rule)
            case code:
                _fired(rule)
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
        _fired(rule)
        await either(resumed, self._stopping)
        if not resumed.is_set():
            raise StoppingError

    def _take(self, method: str) -> Rule | None:
        for index, rule in enumerate(self._rules):
            if rule.method == method and self._hits_left[index]:
                self._hits_left[index] -= 1
                return rule
        return None


def _fired(rule: Rule) -> None:
    log.warning("chaos.fired", method=rule.method, action=rule.action)


def _exit(rule: Rule) -> None:
    _fired(rule)
    os._exit(_AS_IF_KILLED)
