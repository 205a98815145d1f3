"""The client and the informer against the real API server, through the fault proxy."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import aiohttp
import pytest
import pytest_asyncio

from midplan.chaos.api_proxy import ApiFault, api_proxy
from midplan.kube import ApiError, Conflict, Key, Resource, Selection, Unavailable, connect
from midplan.kube.credentials import CredentialSource
from midplan.kube.resources import CONFIG_MAPS, SECRETS, SERVICE_ACCOUNTS
from midplan.kube.transport import Request
from midplan.runtime import Election, Manager

pytestmark = pytest.mark.asyncio(loop_scope="session")
ROLE_BINDINGS = Resource("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings")
ROLES = Resource("rbac.authorization.k8s.io/v1", "Role", "roles")
PASSING = [
    ApiFault.THROTTLE,
    ApiFault.PLAIN_503,
    ApiFault.RPC_UNAVAILABLE,
    ApiFault.ETCD_TIMEOUT,
    ApiFault.RESET,
    ApiFault.SILENCE,
]
VERBS = ["get", "list", "create", "update", "patch", "apply", "delete", "delete-collection"]


class ReferenceSandbox:
    """`kube` goes through the proxy, and `admin` goes round it."""

    def __init__(self, stage, namespace, proxy, kube):
        self.stage, self.admin = stage, stage.cluster.kube
        self.namespace, self.proxy, self.kube = namespace, proxy, kube
        self.ours = Selection(namespace, "test")

    def key(self, name):
        return Key(self.namespace, name)

    def body(self, name, value):
        metadata = self.key(name)._asdict() | {"labels": {"test": name}}
        return {"metadata": metadata, "data": {"value": value}}

    async def put(self, name, value="old"):
        return await self.admin.apply(CONFIG_MAPS, self.body(name, value))

    async def value(self, name):
        raw = await self.admin.find(CONFIG_MAPS, self.key(name))
        return raw and raw["data"]["value"]

    @asynccontextmanager
    async def running(self, manager):
        async with asyncio.TaskGroup() as group:
            group.create_task(manager.run(signals=False))
            try:
                await self.stage.eventually("a watch to open", lambda: self.proxy.watches)
                yield
            finally:
                manager.stop()

    @asynccontextmanager
    async def informer(self, timeout=30, **options):
        manager = Manager(replace(self.kube, timeout=timeout), "test")
        cache = manager.informer(
            CONFIG_MAPS, lambda raw: raw["data"]["value"], self.ours, **options
        )
        async with self.running(manager):
            yield cache

    async def sees(self, cache, name, value):
        await self.stage.eventually(
            f"the cache to catch up on {name}", lambda: cache.get(self.key(name)) == value
        )

    def count_lists(self):
        return self.proxy.inject(ApiFault.NONE, lambda call: "limit" in call.query)


@pytest_asyncio.fixture(loop_scope="session")
async def sandbox(midplan_stage):
    async with (
        midplan_stage.namespace("api-faults") as namespace,
        api_proxy(midplan_stage.cluster) as proxy,
        connect(proxy.kubeconfig) as kube,
    ):
        yield ReferenceSandbox(midplan_stage, namespace, proxy, kube)


async def use(sandbox, verb, name, old):
    """Calls the verb, and checks that it did its work.

    The client keeps its usual deadline. On a busy machine, one of a few seconds can pass before the
    call has reached the proxy, and then the fault never lands.
    """
    kube, key, new = sandbox.kube, sandbox.key(name), sandbox.body(name, "new")
    selection = Selection(sandbox.namespace, f"test={name}")
    match verb:
        case "get":
            assert await kube.get(CONFIG_MAPS, key) == old
        case "list":
            assert [Key.of(raw) for raw in (await kube.list(CONFIG_MAPS, selection)).items] == [key]
        case "create":
            await kube.create(CONFIG_MAPS, new)
        case "update":
            await kube.update(CONFIG_MAPS, old | {"data": new["data"]})
        case "patch":
            await kube.patch(CONFIG_MAPS, key, new)
        case "apply":
            await kube.apply(CONFIG_MAPS, new)
        case "delete":
            assert await kube.delete(CONFIG_MAPS, key, uid=old["metadata"]["uid"])
        case "delete-collection":
            await kube.delete_collection(CONFIG_MAPS, selection)
    after = "old" if verb in ("get", "list") else None if "delete" in verb else "new"
    assert await sandbox.value(name) == after


async def for_every_verb_and_fault(sandbox, check, times):
    """Runs the cases together, each on an object of its own, so that their waits overlap."""
    async with asyncio.TaskGroup() as group:
        for fault in PASSING:
            for verb in VERBS:
                name = f"{verb}.{fault}"
                old = None if verb == "create" else await sandbox.put(name)
                injection = sandbox.proxy.inject(
                    fault, lambda call, n=name: n in f"{call} {call.body}", times
                )
                group.create_task(check(verb, name, old, injection), name=name)


async def test_every_verb_rides_out_every_passing_fault(sandbox):
    async def check(verb, name, old, injection):
        began = asyncio.get_running_loop().time()
        await use(sandbox, verb, name, old)
        assert injection.hits == 1
        if injection.fault is ApiFault.THROTTLE:
            # The client waited for Retry-After.
            assert asyncio.get_running_loop().time() - began >= 1

    await for_every_verb_and_fault(sandbox, check, times=1)


async def test_every_verb_gives_up_at_its_deadline_when_the_fault_lasts(sandbox):
    async def check(verb, name, old, injection):
        with pytest.raises(Unavailable):
            await asyncio.wait_for(use(sandbox, verb, name, old), 60)
        assert injection.hits >= 1
        assert await sandbox.value(name) == (old and "old")

    await for_every_verb_and_fault(sandbox, check, times=None)


@pytest.mark.parametrize("fault", [ApiFault.COMMIT_THEN_FAIL, ApiFault.FAIL_THEN_COMMIT])
@pytest.mark.parametrize(("naive", "objects"), [(False, 1), (True, 2)], ids=["create", "control"])
async def test_a_retried_create_makes_no_second_object(sandbox, fault, naive, objects):
    lost = sandbox.proxy.inject(fault, lambda call: call.method == "POST", times=1)
    body = {
        "metadata": {"namespace": sandbox.namespace, "generateName": "x-", "labels": {"test": "x"}}
    }
    if naive:  # The naive client lets the server generate the name.
        made = await sandbox.kube.request(
            Request("POST", CONFIG_MAPS.path(sandbox.namespace), body=body)
        )
    else:
        made = await sandbox.kube.create(CONFIG_MAPS, body)
    await lost.commit()
    stored = [Key.of(raw) for raw in (await sandbox.admin.list(CONFIG_MAPS, sandbox.ours)).items]
    assert (lost.hits, len(stored)) == (1, objects)
    assert Key.of(made) in stored


@pytest.mark.parametrize("verb", ["update", "patch", "delete"])
@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
async def test_a_late_write_overwrites_nothing_newer(sandbox, verb, guarded):
    old, body = (await sandbox.put("a"))["metadata"], sandbox.body("a", "stale")
    late = sandbox.proxy.inject(ApiFault.FAIL_THEN_COMMIT, times=1)
    if guarded:
        body["metadata"]["resourceVersion"] = old["resourceVersion"]
    if verb == "update":
        await sandbox.kube.update(CONFIG_MAPS, body)
    elif verb == "patch":
        await sandbox.kube.patch(CONFIG_MAPS, sandbox.key("a"), body)
    else:
        await sandbox.kube.delete(
            CONFIG_MAPS, sandbox.key("a"), uid=old["uid"] if guarded else None
        )
    await sandbox.put("a", "newer")
    assert await late.commit() == [409 if guarded else 200]
    assert (await sandbox.value("a") == "newer") == guarded


async def test_an_update_that_committed_unseen_ends_in_a_conflict(sandbox):
    old = await sandbox.put("a")
    lost = sandbox.proxy.inject(ApiFault.COMMIT_THEN_FAIL, times=1)
    with pytest.raises(Conflict):
        await sandbox.kube.update(CONFIG_MAPS, old | {"data": {"value": "new"}})
    assert (lost.hits, await sandbox.value("a")) == (1, "new")


async def test_an_empty_name_does_not_delete_the_collection(sandbox):
    await sandbox.put("a")
    assert not await sandbox.kube.delete(CONFIG_MAPS, sandbox.key(""))
    assert await sandbox.value("a") == "old"
    await sandbox.kube.request(Request("DELETE", CONFIG_MAPS.path(*sandbox.key(""))))  # the control
    assert await sandbox.value("a") is None


async def test_an_object_of_over_4_mib_on_the_wire_is_listed_and_watched(sandbox):
    large = "<" * 1_000_000  # the server writes each as \u003c
    await sandbox.put("listed", large)
    assert len(await sandbox.kube.read_text(CONFIG_MAPS.path(*sandbox.key("listed")))) > 4 << 20
    lists = sandbox.count_lists()
    async with sandbox.informer() as cache:
        await sandbox.put("watched", large)
        await sandbox.sees(cache, "watched", large)
        assert [len(value) for value in cache.values()] == [len(large)] * 2
    assert lists.hits == 1


async def test_a_routine_close_resumes_with_no_new_list(sandbox):
    lists = sandbox.count_lists()
    async with sandbox.informer() as cache:
        closed = sandbox.proxy.inject(ApiFault.CLOSE_WATCHES)
        await sandbox.put("a")
        await sandbox.sees(cache, "a", "old")
    assert (closed.hits, lists.hits) == (1, 1)


async def test_a_silent_watch_is_replaced_within_its_bound(sandbox):
    """kopf#957"""
    async with sandbox.informer(timeout=4, watch_seconds=1) as cache:
        silenced = sandbox.proxy.inject(ApiFault.SILENCE_WATCHES)
        lists = sandbox.count_lists()
        # However long the write takes, no new list may show it before the cache is checked.
        held_back = sandbox.proxy.inject(ApiFault.PLAIN_503)
        await sandbox.put("a")
        assert cache.values() == []
        held_back.clear()
        # The limit adds up the informer's bound, one backoff and a margin for a slow machine.
        async with asyncio.timeout(1 + 4 / 2 + 1.6 + 10):
            await sandbox.sees(cache, "a", "old")
    assert silenced.hits == 1
    assert lists.hits >= 1


async def test_a_watch_rides_out_every_passing_fault(sandbox):
    """kopf#1108, where one 429 ended the watcher"""

    async def check(fault, stack):
        proxy = await stack.enter_async_context(api_proxy(sandbox.stage.cluster))
        kube = await stack.enter_async_context(connect(proxy.kubeconfig))
        own, name = ReferenceSandbox(sandbox.stage, sandbox.namespace, proxy, kube), str(fault)
        refused = proxy.inject(fault, lambda call: call.watch, times=1)
        async with own.informer(timeout=4, watch_seconds=1) as cache:
            await own.put(name)
            await own.sees(cache, name, "old")
        assert refused.hits == 1

    async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
        for fault in PASSING:
            group.create_task(check(fault, stack))


@pytest.mark.parametrize("fault", [ApiFault.GONE_STATUS, ApiFault.GONE_EVENT])
async def test_410_relists_and_sees_the_missed_delete(sandbox, fault):
    """airflow#21087"""
    await sandbox.put("a")
    async with sandbox.informer() as cache:
        changes, lists = [], sandbox.count_lists()
        cache.on_change(changes.append)
        # Every watch fails, so only a list can update the cache.
        gone = sandbox.proxy.inject(fault)
        assert sandbox.proxy.inject(ApiFault.CLOSE_WATCHES).hits == 1
        await sandbox.admin.delete(CONFIG_MAPS, sandbox.key("a"))
        await sandbox.sees(cache, "a", None)
    assert gone.hits >= 1
    assert lists.hits >= 1
    assert [(change.old, change.new) for change in changes] == [("old", None)]


async def test_a_standby_serves_metrics_and_healthz_is_red_while_its_watch_cannot_recover(sandbox):
    """kopf#1108, where the probes stayed green"""
    with socket.create_server((sandbox.stage.cluster.host_address, 0)) as free:
        host, port = free.getsockname()
    sandbox.proxy.inject(
        ApiFault.PLAIN_503, lambda call: "/leases" in call.path
    )  # so it never leads
    manager = Manager(
        sandbox.kube, "test", http=(host, port), election=Election(sandbox.key("lease"))
    )
    manager.informer(CONFIG_MAPS, dict, sandbox.ours, unhealthy_after=0.2)

    async def page(path, status=200):
        async def probe():
            async with aiohttp.request("GET", f"http://{host}:{port}{path}") as response:
                return response.status == status and await response.text()

        return await sandbox.stage.eventually(f"{status} from {path}", probe)

    async with sandbox.running(manager):
        assert [await page("/healthz"), await page("/readyz")] == ["ok", "ok"]
        assert json.loads(await page("/debug/workers")) == {"workers": []}
        throttled = sandbox.proxy.inject(ApiFault.THROTTLE, lambda call: call.watch)
        sandbox.proxy.inject(ApiFault.CLOSE_WATCHES)
        await sandbox.stage.eventually("a watch to be refused", lambda: throttled.hits)
        assert "watching configmaps has failed" in await page("/healthz", 503)
        throttled.clear()
        await page("/healthz")
        metrics, authority = await page("/metrics"), sandbox.proxy.url.removeprefix("https://")
    assert 'leader_election_master_status{name="lease"} 0.0' in metrics
    assert f'rest_client_requests_total{{code="429",host="{authority}",method="GET"}}' in metrics


async def reader_token(sandbox, name):
    """A token that may get ConfigMaps here, for as long as the Secret `name` exists."""
    reader = {"metadata": sandbox.key("reader")._asdict()}
    rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}
    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "reader"},
        "subjects": [{"kind": "ServiceAccount"} | reader["metadata"]],
    }
    await sandbox.admin.apply(SERVICE_ACCOUNTS, reader)
    await sandbox.admin.apply(ROLES, reader | {"rules": [rule]})
    await sandbox.admin.apply(ROLE_BINDINGS, reader | binding)
    await sandbox.admin.create(SECRETS, {"metadata": sandbox.key(name)._asdict()})
    spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": name}}
    path = SERVICE_ACCOUNTS.path(*sandbox.key("reader"), "token")
    return (await sandbox.admin.request(Request("POST", path, body={"spec": spec})))["status"][
        "token"
    ]


async def status_of(call):
    try:
        await call
    except ApiError as error:
        return error.status
    return 200


async def test_a_rotated_token_is_picked_up_without_a_restart(sandbox, tmp_path):
    """kubernetes_asyncio#253"""
    await sandbox.put("a")
    old, new = await reader_token(sandbox, "old"), await reader_token(sandbox, "new")
    (token := tmp_path / "token").write_text(old)
    config = sandbox.proxy.kubeconfig_text(str(token)).replace('"token":', '"tokenFile":')
    (kubeconfig := tmp_path / "kubeconfig").write_text(config)

    async with connect(kubeconfig) as kube, connect(kubeconfig) as scout:

        async def answers(status):
            return await status_of(scout.get(CONFIG_MAPS, sandbox.key("a"))) == status

        await sandbox.admin.delete(SECRETS, sandbox.key("old"))
        await sandbox.stage.eventually("the old token to be refused", lambda: answers(401))
        token.write_text(new)
        await sandbox.stage.eventually("the new token's rights to apply", lambda: answers(200))
        codes = []
        kube.transport.on_response = lambda code, *_: codes.append(code)
        await kube.get(CONFIG_MAPS, sandbox.key("a"))  # The client still holds the old token.
    assert codes == ["401", "200"]


async def test_the_proxy_gives_a_caller_its_own_rights_and_one_with_no_token_none(
    sandbox, tmp_path
):
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(sandbox.proxy.kubeconfig_text(await reader_token(sandbox, "secret")))
    assert await status_of(sandbox.kube.get(SECRETS, sandbox.key("secret"))) == 200
    async with connect(kubeconfig) as reader:
        assert await status_of(reader.get(SECRETS, sandbox.key("secret"))) == 403

    tls = (await CredentialSource(kubeconfig, None).get()).tls
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(60)) as session:
        for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer wrong"}):
            # The API server would show /version to an anonymous caller.
            async with session.get(
                f"{sandbox.proxy.url}/version", ssl=tls, headers=headers
            ) as answer:
                assert answer.status == 401
