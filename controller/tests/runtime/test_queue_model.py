"""Each queue against a model made of plain lists, under random calls, cancellations and ticks."""

import asyncio

import looptime
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from midplan.kube import Key
from midplan.runtime.queue import ClassicQueue, PriorityQueue, ShutDown

keys = st.sampled_from([Key("ns", name) for name in "abcd"])
delays = st.sampled_from([0, 0, 1, 3])
priorities = st.sampled_from([0, -100, 5])
QUICK = settings(
    max_examples=50, stateful_step_count=40, derandomize=True, deadline=None, database=None
)


class Model:
    def __init__(self):
        self.line, self.timers, self.working, self.closed = [], {}, [], False

    def expire(self, now):
        for key in sorted(self.timers, key=self.timers.get):
            if self.timers[key] <= now + 1e-6 and not self.closed:
                del self.timers[key]
                self.fire(key)


class ClassicModel(Model):
    def add(self, key, due, priority):
        if due is None:
            self.fire(key)
        else:
            self.timers[key] = min(due, self.timers.get(key, due))

    def fire(self, key):
        if key not in self.line:
            self.line.append(key)

    def depth(self):
        return len(set(self.line) - set(self.working))

    def next(self):
        return next((key for key in self.line if key not in self.working), None)

    def take(self, key):
        self.line.remove(key)

    def done(self, key):
        if key in self.line:
            self.line.remove(key)
            self.line.append(key)


class PriorityModel(Model):
    def __init__(self):
        super().__init__()
        self.priority, self.overtakes = {}, 0

    def add(self, key, due, priority):
        if due is None:
            self.timers.pop(key, None)
        elif key in self.timers or key not in self.line:
            self.timers[key] = min(due, self.timers.get(key, due))
        if key not in self.line or priority > self.priority[key]:
            self.priority[key] = priority
            self.fire(key)

    def fire(self, key):
        self.line = [other for other in self.line if other != key] + [key]

    def depth(self):
        return len(self.line) - len(self.timers)

    def free(self):
        return [key for key in self.line if key not in self.timers and key not in self.working]

    def next(self):
        if self.closed or not self.free():
            return None
        return self.free()[0] if self.overtakes == 9 else max(self.free(), key=self.priority.get)

    def take(self, key):
        self.overtakes = 0 if key == self.free()[0] else self.overtakes + 1
        self.line.remove(key)

    def done(self, key):
        pass


class Machine(RuleBasedStateMachine):
    """Only `tick` and `settle` run the loop, so other steps pile up and race one another."""

    def __init__(self, kind, model):
        super().__init__()
        self.loop = looptime.new_event_loop(noop_cycles=0)
        self.model, self.getters, self.timers_set = model(), [], 0

        async def make():
            return kind()

        self.queue = self.loop.run_until_complete(make())

    async def getter(self):
        try:
            key = (await self.queue.get()).key
        except ShutDown:
            assert self.model.closed
            assert self.model.next() is None
            return
        self.model.expire(self.loop.time())
        assert key == self.model.next()
        self.model.take(key)
        self.model.working.append(key)

    @rule(key=keys, delay=delays, priority=priorities)
    def add(self, key, delay, priority):
        self.timers_set += 1
        delay = delay and delay - 0.5 + self.timers_set / 10000  # no two timers tie
        self.queue.add_after(key, delay, "", priority)
        if not self.model.closed:
            self.model.add(key, self.loop.time() + delay if delay else None, priority)

    @rule(adds=st.lists(st.tuples(keys, delays, priorities), min_size=4, max_size=8))
    def add_many(self, adds):
        for add in adds:
            self.add(*add)

    @rule(count=st.integers(1, 3), park=st.booleans())
    def get(self, count, park):
        self.getters += [self.loop.create_task(self.getter()) for _ in range(count)]
        if park:
            self.tick()

    @rule(index=st.integers(0, 3))
    def cancel(self, index):
        if self.getters:
            self.getters[index % len(self.getters)].cancel()

    @rule(key=keys)
    def cancel_the_getter_that_an_add_wakes(self, key):
        self.get(2, park=True)
        self.add(key, 0, 0)
        next((getter for getter in self.getters if not getter.done()), self.getters[0]).cancel()
        self.settle()

    @rule(index=st.integers(0, 3))
    def done(self, index):
        if working := self.model.working:
            key = working.pop(index % len(working))
            self.queue.done(key)
            self.model.done(key)

    @rule(dice=st.integers(0, 4))
    def sometimes_shut_down(self, dice):
        if dice == 4:
            self.queue.shutdown()
            self.model.closed = True

    @rule()
    def tick(self):
        self.loop.call_soon(self.loop.stop)
        self.loop.run_forever()

    @rule()
    def settle(self):
        self.loop.run_until_complete(asyncio.sleep(1))
        self.model.expire(self.loop.time())
        if any(not getter.done() for getter in self.getters):
            assert self.model.next() is None, "a getter sleeps beside a ready key"
            assert not self.model.closed, "a getter sleeps through shutdown"

    @invariant()
    def getters_got_what_the_model_says(self):
        for getter in [getter for getter in self.getters if getter.done()]:
            self.getters.remove(getter)
            if not getter.cancelled():
                getter.result()

    @rule()
    # This is not an invariant, because reading the statistics wakes getters, and would hide a lost
    # wake-up.
    def measure(self):
        assert len(self.queue) == self.model.depth()
        assert set(self.queue.statistics().working) == set(self.model.working)

    def teardown(self):
        try:
            self.settle()
            self.sometimes_shut_down(4)
            self.settle()
            self.getters_got_what_the_model_says()
        finally:
            for getter in self.getters:
                getter.cancel()
            self.tick()
            self.loop.close()


@pytest.mark.parametrize(
    ("kind", "model"), [(ClassicQueue, ClassicModel), (PriorityQueue, PriorityModel)]
)
def test_the_queue_behaves_as_its_model(kind, model):
    run_state_machine_as_test(lambda: Machine(kind, model), settings=QUICK)


class WakesNobodyAtShutdown(PriorityQueue):
    def shutdown(self):
        self._closed = True


class DropsACancelledWakeUp(PriorityQueue):
    async def get(self):
        while not self._can_deliver() and not self._closed:
            await self._wait_for_wake()
        return await super().get()


@pytest.mark.parametrize("kind", [ClassicQueue, WakesNobodyAtShutdown, DropsACancelledWakeUp])
def test_the_model_rejects_a_queue_that_behaves_otherwise(kind):
    first_failure = settings(QUICK, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError):
        run_state_machine_as_test(lambda: Machine(kind, PriorityModel), settings=first_failure)
