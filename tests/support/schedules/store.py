"""The network between a gateway and a real Redis. Redis answers at once, and all delay is virtual."""

from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

FAULTS = ("refused", "silent", "answer lost", "late")


class Wire:
    """Stands for the module's `Redis` class, for its client and for that client's pool."""

    def __init__(self, world, client):
        self.fault = None
        self.trips = 0  # under way
        self.has_news = False  # a tenant's account has changed since the last look
        self.has_forgotten_us = False
        self._world, self._client = world, client
        self.connection_pool = self
        client.flushall()

    def from_url(self, url, **_):
        return self

    def register_script(self, text):
        self._script = self._client.register_script(text)
        return self._call

    async def aclose(self):
        pass

    disconnect = aclose

    def empty(self):
        self._client.flushall()
        self.has_forgotten_us = True

    def accounts(self, tenants):
        """Of each: requests running, tokens reserved, tokens today, and when that was."""
        lines = self._client.pipeline(transaction=False)
        for tenant in tenants:
            lines.hmget(f"kvgate:v1:{{schedule}}:tenant:{tenant}", "running", "reserved", "today", "seen_s")
        return {name: [float(n or 0) for n in row] for name, row in zip(tenants, lines.execute(), strict=True)}

    def ledgers(self):
        """The day, the tenant, and its totals."""
        for key in self._client.keys("*:ledger:*"):
            for field, text in self._client.hgetall(key).items():
                if field[0].isdigit():
                    *counts, whole, picos = text.split()
                    yield field, key.rpartition(":")[2], *counts, f"{whole}.{picos:0>12}"

    async def _call(self, keys, arguments):
        loop, fault = self._world.loop, self.fault
        answer = loop.create_future()

        def reply(result):
            self.trips -= 1
            if not answer.done():
                answer.set_exception(result) if isinstance(result, RedisError) else answer.set_result(result)

        def arrive():
            result = self._run(keys, arguments)
            loop.call_later(loop.lag_s(), reply, RedisConnectionError("reset") if fault == "answer lost" else result)

        self.trips += 1
        if fault in ("refused", "silent"):  # the gateway gives up on a silent one first
            loop.call_later(0.3 if fault == "silent" else loop.lag_s(), reply, RedisConnectionError(fault))
        else:
            loop.call_later(self._world.rng.choice((0.25, 0.6)) if fault == "late" else loop.lag_s(), arrive)
        return await answer

    def _run(self, keys, arguments):
        try:
            # A batch that arrives late runs at the store's time, and not at that of its sending.
            results = self._script(keys, [*arguments[:-1], repr(self._world.unix_s())])
        except RedisError as error:
            return error
        if isinstance(results, str):  # it has only asked for more keys
            return results
        self.has_news = self.has_news or any(name in arguments[3] for name in ("reserve", "settle", "join", "charge"))
        self.has_forgotten_us = self.has_forgotten_us and not (results and '["join"]' in arguments[3])
        return results
