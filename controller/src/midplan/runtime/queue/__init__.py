"""Two work queues behind one interface. They differ in what an add does to a pending timer."""

from midplan.runtime.queue.base import LOW_PRIORITY, Item, Queue, ShutDown
from midplan.runtime.queue.classic import ClassicQueue
from midplan.runtime.queue.priority import PriorityQueue

QUEUES: dict[str, type[Queue]] = {"priority": PriorityQueue, "classic": ClassicQueue}

__all__ = ["LOW_PRIORITY", "QUEUES", "ClassicQueue", "Item", "PriorityQueue", "Queue", "ShutDown"]
