from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata

from midplan.link.loss import cause_of


def test_a_connect_whose_packets_are_dropped_is_named_as_silence():
    """gRPC's words under a packet filter on kind. A frozen process still completes a handshake."""
    details = (
        "failed to connect to all addresses; last error: UNKNOWN: ipv4:10.244.0.11:30000: "
        "tcp handshaker shutdown"
    )
    error = AioRpcError(StatusCode.UNAVAILABLE, Metadata(), Metadata(), details)
    assert cause_of(error) == "the worker is silent: connecting timed out"
