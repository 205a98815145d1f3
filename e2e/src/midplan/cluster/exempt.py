"""Sockets that a local partition lets through: those of probes, and of the testbed's requests."""

import socket

import aiohttp

HIGHEST_TTL = 255


def exempt_socket(_: object = None) -> socket.socket:
    made = socket.socket()
    made.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, HIGHEST_TTL)
    made.setblocking(False)
    return made


def exempt_connector() -> aiohttp.TCPConnector:
    """Like a kubelet's prober, it keeps no connection and checks no certificate."""
    return aiohttp.TCPConnector(socket_factory=exempt_socket, force_close=True, limit=0, ssl=False)
