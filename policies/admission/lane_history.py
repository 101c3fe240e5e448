"""What the batch lane remembers on upstreams: the live traffic to leave room for, and how long its lines wait."""

from math import inf

from kvgate.policies.admission.request import AdmissionRequest, Estimate
from kvgate.policies.contract.model import TrafficClass
from kvgate.policies.data_struct import DataStruct

LIVE_FOR_S = 30.0  # after a class's last request
OVERDUE_FACTOR = 40  # so overdue lines take 2.5% of the time at most, which is half of what a p95 allows
_PROMPT_MEMORY = 0.95  # for each request, so that the longest of the last few counts


class ExpectedArrival(DataStruct, frozen=True):
    """The next request of a class, were it among the longer of its recent ones."""

    traffic_class: TrafficClass
    prompt_tokens: float  # that are not cached
    reply_tokens: float


class LiveTraffic:
    """The live requests that one backend has lately started."""

    def __init__(self) -> None:
        self._by_class: dict[str, tuple[float, ExpectedArrival]] = {}  # each until when it is expected

    def note_start(self, request: AdmissionRequest) -> None:
        assert request.started_s is not None
        now_s, traffic_class, estimate = request.started_s, request.classified.traffic_class, request.estimate
        tokens: float = request.prompt_tokens - estimate.cached_tokens
        if (last := self._by_class.get(traffic_class.name)) and now_s < last[0]:
            tokens = max(tokens, _PROMPT_MEMORY * last[1].prompt_tokens)
        arrival = ExpectedArrival(traffic_class, tokens, estimate.reply_tokens)
        self._by_class[traffic_class.name] = now_s + LIVE_FOR_S, arrival

    def expected(self, now_s: float) -> list[ExpectedArrival]:
        return [arrival for until_s, arrival in self._by_class.values() if now_s < until_s]


class LaneProgress:
    """How long the lane has got nowhere on one replica. A line is overdue after many times its own work."""

    def __init__(self) -> None:
        self.overdue_id: int | None = None  # of the last line that started so
        self._since_s = -inf  # when a line last finished, or started as overdue
        self._withdrawn_arrived_s = inf  # the earliest among those withdrawn since, which come back as new requests

    def is_overdue(self, line: AdmissionRequest, estimate: Estimate, now_s: float) -> bool:
        waited_s = now_s - max(self._since_s, min(line.arrived_s, self._withdrawn_arrived_s))
        return waited_s > max(OVERDUE_FACTOR * estimate.work_s, LIVE_FOR_S)

    def note_start(self, line: AdmissionRequest) -> None:
        assert line.started_s is not None
        if self.is_overdue(line, line.estimate, line.started_s):
            self.overdue_id = line.id
            self.note_progress(line.started_s)

    def note_withdrawal(self, line: AdmissionRequest) -> None:
        self._withdrawn_arrived_s = min(self._withdrawn_arrived_s, line.arrived_s)

    def note_progress(self, now_s: float) -> None:
        self._since_s, self._withdrawn_arrived_s = now_s, inf
