"""Random requests, made over ASGI by callers who may be slow, stall or hang up."""

import asyncio
import json
from math import inf

from support.runner import expected_output
from support.schedules.contracts import CLASSES, TENANTS, key_of, some

LONGEST_SEND_S = 0.03


def random_request(rng, contract, stems):
    """Its tenant and its body. The stems are prefixes that requests share."""
    prompts = [
        rng.choice(stems)[: rng.choice((0, 20, 20, 36, 52))] + "".join(rng.choices("xyz ", k=6)) for _ in range(2)
    ]
    body = {"prompt": prompts if rng.random() < 0.07 else prompts[0], "temperature": 0}
    if rng.random() < 0.07:
        body["prompt"] = rng.choice((f"{prompts[0]}[nan]", f"{prompts[0]}[[done]]", prompts[0] + "long " * 20))
    elif rng.random() < 0.1:
        body = {"messages": [{"role": "user", "content": prompts[0][:40]}], "temperature": 0}
    body |= some(rng, 0.9, max_tokens=(1, 4, 8, 12, 24), task_type=list(contract["traffic_classes"]))
    body |= some(rng, 0.15, n=(2, 3), deadline_ms=(30, 150, 300, 600), stop=("e", "k"), priority=("low",))
    body |= some(rng, 0.02, task_type=CLASSES, top_p=(7,))
    body |= some(rng, 0.3, prompt_cache_key=("one", "two"))
    if rng.random() < 0.6:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    listed = [name for name in contract["tenants"] if name != "*"]
    return rng.choice(listed if rng.random() < 0.9 else TENANTS), body


class Caller:
    def __init__(self, label, tenant, body, pause_s=0.0):
        """It takes `pause_s` over each piece that it sends or reads."""
        self.label, self.tenant, self.body = label, tenant, body
        self.status = None
        self.headers = {}
        self.content = b""
        self.is_answered = False  # to the last byte
        self.hangs_up_after = None  # this many pieces of the reply
        self.gone = asyncio.Event()
        self.left_s = inf
        self.records = []
        self.charges = []
        self._pause_s = pause_s
        self._unsent = [json.dumps(body).encode(), b""]

    async def call(self, app):
        headers = {
            "x-request-id": self.label,
            "x-tenant-id": self.tenant,
            "authorization": f"Bearer {key_of(self.tenant)}",
        }
        path = "/v1/chat/completions" if "messages" in self.body else "/v1/completions"
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await app({"type": "http", "method": "POST", "path": path, "headers": pairs}, self._receive, self._send)

    def hang_up(self):
        self.left_s = min(self.left_s, asyncio.get_running_loop().time())
        self.gone.set()

    def events(self):
        """The reply's JSON objects: a stream's events, or the one body."""
        if self.headers["content-type"] != "text/event-stream":
            return [json.loads(self.content)]
        *events, done, rest = self.content.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b""), f"{self.label}'s stream does not end with [DONE]"
        return [json.loads(event.removeprefix(b"data: ")) for event in events if not event.startswith(b":")]

    def check_choices(self, is_whole):
        """Whatever befell it, a choice is the model's own text, with no token lost or repeated, and ends once."""
        prompts, n = self.body.get("prompt"), self.body.get("n", 1)
        prompts = prompts if isinstance(prompts, list) else [prompts]
        choices = [choice for event in self.events() for choice in event.get("choices", ())]
        for index in range(n * len(prompts)):
            own, prompt = [choice for choice in choices if choice["index"] == index], prompts[index // n]
            ends = [choice for choice in own if choice["finish_reason"]]
            assert ends == own[-1:] != [] or not (is_whole or ends), f"{self.label}: choice {index} has ends {ends}"
            if prompt and "[[" not in prompt and "prompt_tokens" not in self.headers.get("x-kvgate-reduced", ""):
                text = "".join(choice["text"] for choice in own).encode()
                assert list(text) == expected_output(prompt.encode(), len(text)), f"{self.label} got a wrong text"

    async def _receive(self):
        if self._unsent and self._pause_s:
            await asyncio.sleep(min(self._pause_s, LONGEST_SEND_S))
        if self._unsent and not self.gone.is_set():
            return {"type": "http.request", "body": self._unsent.pop(0), "more_body": bool(self._unsent)}
        await self.gone.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        assert not self.is_answered, f"{self.label} was sent more after its reply's end"
        if message["type"] == "http.response.start":
            assert self.status is None, f"{self.label} was sent two status lines"
            self.status = message["status"]
            self.headers = {name.decode(): value.decode() for name, value in message["headers"]}
            return
        if self._pause_s and self.headers["content-type"] == "text/event-stream":
            await asyncio.sleep(self._pause_s)
        self.content += message["body"]
        self.is_answered = not message.get("more_body")
        if self.hangs_up_after is not None and self.content.count(b"\n\n") >= self.hangs_up_after:
            self.hang_up()


class Line(Caller):
    """Of a batch job. Its job is cancelled when the caller is `gone`, or if it waits long for its quotas."""

    def __init__(self, label, tenant, body, gateway):
        body = {key: value for key, value in body.items() if key not in ("stream", "stream_options", "deadline_ms")}
        super().__init__(label, tenant, body | {"max_tokens": 40})
        self._gateway = gateway

    async def call(self, lane):
        route = "/v1/chat/completions" if "messages" in self.body else "/v1/completions"
        impatience = asyncio.get_running_loop().call_later(0.5, self.hang_up)
        bills = []
        line = asyncio.create_task(lane.run(self._identify, route, self._unsent[0], impatience.cancel, bills.append))
        canceller = asyncio.create_task(self.gone.wait())
        canceller.add_done_callback(lambda _: line.cancel())
        await asyncio.wait([line])
        canceller.cancel()
        for bill in bills:
            await bill.close(self._gateway.quotas.settle)
        if not line.cancelled():
            response = line.result().response
            self.status, self.content, self.is_answered = response.status, response.body, True
            reductions = [ruling.reduction for ruling in self.records[0].rulings]
            self.headers = {"content-type": "", "retry-after": "", "x-kvgate-reduced": str(reductions)}

    def _identify(self):
        return self._gateway.policy.identity.identify(api_key=key_of(self.tenant), tenant_id=self.tenant, plan=None)
