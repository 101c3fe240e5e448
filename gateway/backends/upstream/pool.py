"""The replicas of one upstream backend, as they are discovered, come and go."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from statistics import fmean

from yarl import URL

from kvgate.gateway.backends.clock import AwakeClock
from kvgate.gateway.backends.upstream.client import Address, UpstreamClient
from kvgate.gateway.backends.upstream.connections import ConnectionPool
from kvgate.gateway.backends.upstream.cost_estimator import HostedCostEstimator
from kvgate.gateway.backends.upstream.dialects import dialect_of
from kvgate.gateway.backends.upstream.health import HealthChecker, PoolSettings, ServedModel
from kvgate.gateway.backends.upstream.server_info import ServerInfo
from kvgate.gateway.config.secret import Secret
from kvgate.policies.admission.replica_load import ExternalLoad
from kvgate.policies.contract.model import DNS_PREFIX

_ROUNDS_IN_A_CHECK = 4
_CHECKS_IN_A_LOOKUP = 5
log = logging.getLogger(__name__)

MAX_ADDRESSES = 1024  # of one name
_LOOKUP_TIMEOUT_S = 5.0

Resolver = Callable[[str], Awaitable[Sequence[str]]]  # raises OSError


async def resolve_by_system(host: str) -> list[str]:
    """IPv4 if it has any, since a server with both would count as two."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in [entry for entry in found if entry[0] == socket.AF_INET] or found]


class DnsDiscovery:
    """Service discovery, from a backend's `urls` to its replicas' addresses."""

    def __init__(self, resolve: Resolver) -> None:
        self.failures: dict[str, str] = {}  # by URL
        self._resolve = resolve
        self._known: dict[str, list[Address]] = {}

    async def addresses(self, urls: Sequence[str]) -> dict[str, Address]:
        """By the replica's name. A name that cannot be looked up keeps its last addresses, and health decides."""
        self._known = dict(zip(urls, await asyncio.gather(*map(self._expand, urls)), strict=True))
        self.failures = {url: cause for url, cause in self.failures.items() if url in urls}
        return {address.url: address for addresses in self._known.values() for address in addresses}

    async def _expand(self, written: str) -> list[Address]:
        url = URL(written.removeprefix(DNS_PREFIX).rstrip("/"))
        if not written.startswith(DNS_PREFIX):
            return [Address(str(url))]
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                hosts = sorted(set(await self._resolve(url.raw_host or "")))
            if len(hosts) > MAX_ADDRESSES:
                raise OSError(0, f"it has more than {MAX_ADDRESSES} addresses")
        except (OSError, UnicodeError) as error:
            if written not in self.failures:
                log.warning("cannot look up %s: %s", url.host, error or "no answer")
            self.failures[written] = f"cannot look up {url.host}"
            return self._known.get(written, [])
        self.failures.pop(written, None)
        return [Address(str(url.with_host(host)), url.raw_authority) for host in hosts]


class UpstreamPool:
    """The health checkers of one backend's replicas, and the tasks that run them."""

    def __init__(self, settings: PoolSettings, resolve: Resolver) -> None:
        self.checkers: dict[str, HealthChecker] = {}
        self.was_tried = asyncio.Event()  # each of the first replicas is up, or has failed a check
        self._settings = settings
        self._clock = AwakeClock(settings.clock)
        self._urls: Sequence[str] = ()
        self._key: Secret | None = None
        self._discovery = DnsDiscovery(resolve)
        self._changed = asyncio.Event()
        self._model_names: dict[str, str] = {}
        self._tasks: dict[str, list[asyncio.Task[None]]] = {}

    @property
    def last_failure(self) -> str | None:
        failures = [checker.last_failure for checker in self.checkers.values() if checker.state == "down"]
        return next(iter([*self._discovery.failures.values(), *failures]), None)

    def shows_tools(self) -> bool:
        """To the model, unless a replica has reported otherwise. Any thread may call it."""
        return all(checker.replica.client.shows_tools for checker in list(self.checkers.values()))

    def set_endpoints(self, urls: Sequence[str], key: Secret | None) -> None:
        self._urls, self._key = urls, key
        for checker in self.checkers.values():
            checker.replica.client.key = key
            checker.accept_other_weights()
        self._changed.set()

    async def run(self) -> None:
        """Until it is cancelled."""
        async with ConnectionPool() as connections:
            self._stand_in(connections)
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._supervise())
                    while True:
                        self._changed.clear()
                        self._follow(await self._discovery.addresses(self._urls), connections, tasks)
                        with suppress(TimeoutError):
                            async with asyncio.timeout(
                                _CHECKS_IN_A_LOOKUP * self._settings.limits.upstream_check_every_s
                            ):
                                await self._changed.wait()
            finally:
                await asyncio.gather(*(checker.replica.close() for checker in self.checkers.values()))

    def _stand_in(self, connections: ConnectionPool) -> None:
        """Admission learns of a backend from a replica. Until one is up, requests must be routed or refused."""
        settings, estimator = self._settings, HostedCostEstimator()
        absent = self._new_checker(Address(""), connections)
        settings.observer.backend_up(
            settings.backend, absent.replica, settings.capacity(ServerInfo(), estimator.chunk_tokens), estimator.costs
        )
        absent.leave()

    def _new_checker(self, address: Address, connections: ConnectionPool) -> HealthChecker:
        spec = self._settings.spec
        client = UpstreamClient(connections, address, spec.model, dialect_of(spec), self._key)
        model = ServedModel(spec.model, self._model_names, address.authority or address.url)
        return HealthChecker(self._settings, address.url, client, self._clock, model, self._blame)

    def _blame(self, name: str) -> None:
        if checker := self.checkers.get(name):
            checker.breaker.note_served_elsewhere()

    def _follow(self, addresses: dict[str, Address], connections: ConnectionPool, tasks: asyncio.TaskGroup) -> None:
        for name, checker in self.checkers.items():
            if name not in addresses and checker.state != "leaving":
                checker.leave()
                self._start_tasks(checker, tasks)
        for name in [name for name in addresses if name not in self.checkers or self.checkers[name].state == "leaving"]:
            checker = self.checkers[name] = self.checkers.get(name) or self._new_checker(addresses[name], connections)
            checker.state = "loading"
            self._start_tasks(checker, tasks)
        if not self.was_tried.is_set():
            tasks.create_task(self._await_first_tries(list(self.checkers.values())))

    def _start_tasks(self, checker: HealthChecker, tasks: asyncio.TaskGroup) -> None:
        """Afresh, so that a replica that leaves is not let in. It is still checked, for the sake of what it has."""
        self._cancel_tasks(checker.name)
        loops = checker.keep_checking(), checker.keep_reading(), checker.keep_testing()
        self._tasks[checker.name] = [tasks.create_task(loop) for loop in loops]

    def _cancel_tasks(self, name: str) -> None:
        for task in self._tasks.pop(name, ()):
            task.cancel()

    async def _await_first_tries(self, checkers: Sequence[HealthChecker]) -> None:
        for checker in checkers:
            await checker.was_tried.wait()
        self.was_tried.set()

    async def _supervise(self) -> None:
        clock = self._clock
        while True:
            began_s = clock()  # requests are judged as of then, so that a token which has come is read first
            await asyncio.sleep(clock.next_look_in(self._settings.limits.upstream_check_every_s / _ROUNDS_IN_A_CHECK))
            # A replica whose load is unknown must look neither idle nor full, so it is taken to be like the others.
            known = [outside for checker in self.checkers.values() if (outside := checker.outside) is not None]
            usual = ExternalLoad(*(round(fmean(figures)) for figures in zip(*known, strict=True)))
            longest_reply = max((checker.take_longest_reply() for checker in self.checkers.values()), default=0)
            for name, checker in list(self.checkers.items()):
                checker.compare_lengths(longest_reply)
                checker.end_overdue(min(began_s, clock()))
                checker.share(usual)
                if checker.state == "leaving" and not checker.replica.in_flight.requests:
                    self._cancel_tasks(name)
                    del self.checkers[name]
