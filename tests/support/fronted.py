"""A dispatcher in front of a model upstream, with the real replica and estimator between them. All in virtual time."""

import asyncio
import json
from collections import deque
from dataclasses import replace

from kvgate.engine.scheduling.plan import Capacity
from kvgate.gateway.backends.clock import AwakeClock
from kvgate.gateway.backends.upstream.cost_estimator import StepCostEstimator
from kvgate.gateway.backends.upstream.probe import UNPROBED
from kvgate.gateway.backends.upstream.replica import UpstreamReplica
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.dispatcher import Dispatcher
from kvgate.policies.admission.replica_load import ExternalLoad
from kvgate.policies.attainment import within_budget
from kvgate.policies.contract.load import parse_contract
from kvgate.policies.contract.model import Terms
from kvgate.policies.request import AdmissionParams, Caller, StatedPrompt
from kvgate.policies.rules.classify import Rules


class Fronted:
    """It is also every request's client. A job's line that is refused is sent again, as the job's worker would."""

    def __init__(self, server, classes, *, slots=32, blocks=4000):
        self.server, self.admissions, self.refused = server, [], set()
        self._contract = parse_contract(json.dumps({"service": "s", "traffic_classes": classes}))
        self._slots, self._blocks, self._started_s = slots, blocks, 0.0
        self._lines = {}

    def now_s(self):
        return self.server.now_s - self._started_s

    def run(self, arrivals, *, job=(), until_s=0, slowness=lambda now_s: 1, outside=0):
        """Until the arrivals have ended, and `until_s`. `outside` replies of other clients run all the while."""
        self.server.slowness = slowness(-1)
        asyncio.run(self._run(deque(arrivals), deque(job), until_s, slowness, outside))
        return self

    def of_class(self, name):
        live = [each for each in self.admissions if not each.classified.batch]
        return [each for each in live if each.classified.traffic_class.name == name]

    def kept(self, admissions):
        return [each for each in admissions if each not in self.refused and within_budget(each)]

    def lines_done(self):
        lines = [each for each in self.admissions if each.classified.batch]
        return [line for line in lines if line.usage.generated_tokens == line.candidate.max_tokens]

    def open(self, admission, urgency):
        tokens, count = admission.candidate.prompt.tokens, admission.candidate.max_tokens
        parser = StreamParser(count)
        return UpstreamRequest(admission.id, tokens, count, urgency=urgency, prompt_input="", parser=parser)

    def on_progress(self, admission, progress):
        if progress.finish:
            self._lines.pop(admission, None)

    def on_refusal(self, admission, ruling):
        self.refused.add(admission)

    async def _run(self, arrivals, job, until_s, slowness, outside):
        server, rules = self.server, Rules(self._contract)
        is_observed = any(each.mode == "observe" for each in self._contract.traffic_classes.values())
        traits = UNPROBED if is_observed else await server.probed()
        self._started_s = server.now_s
        dispatcher = Dispatcher(self._contract, self.now_s)
        replica = UpstreamReplica("default", "r", server, dispatcher, AwakeClock(self.now_s), lambda *_: None, None)
        speed = self.estimator = replica.estimator = StepCostEstimator(traits, 0.0)
        capacity = Capacity(self._blocks, 4096, 1000, speed.chunk_tokens, self._slots, 0, "", "")
        replica.total_blocks, replica.outside = capacity.total_blocks, ExternalLoad(0, outside)
        replica.slots = self._slots
        dispatcher.backend_up("default", replica, capacity, speed.costs, "r", speed.prefill_order)
        dispatcher.backend_shared("default", "r", replica.outside)
        server.outside = outside

        def submit(arrival):
            ask = AdmissionParams(traffic_class=arrival.traffic_class, max_tokens=arrival.output_tokens)
            ask = replace(ask, batch=arrival.batch, deadline_ms=arrival.deadline_ms)
            order = rules.classify(Caller("t", Terms()), ask, StatedPrompt(arrival.prompt_tokens), dispatcher.limits())
            self.admissions.append(dispatcher.submit(order, self.now_s(), self))
            return self.admissions[-1]

        def is_over():
            server.slowness = slowness(self.now_s())
            replica.report_prefills()
            dispatcher.tick()
            while arrivals and arrivals[0].at_s <= self.now_s():
                submit(arrivals.popleft())
            job.extendleft([self._lines.pop(line) for line in self.refused.intersection(self._lines)])
            while job and job[0].at_s <= self.now_s() and len(self._lines) < 2 * self._slots:
                line = job.popleft()
                self._lines[submit(line)] = line
            if arrivals or self.now_s() < until_s:
                return False
            has_live = any(not each.request.urgency.background for each in replica.in_flight.requests.values())
            return not (has_live or dispatcher.states()["default"].admission)

        await server.step_until(is_over)
        await replica.close()
