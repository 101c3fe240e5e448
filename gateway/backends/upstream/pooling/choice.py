"""The reply to a pooling request, put together from the calls that it took."""

from kvgate.engine.scheduling.report import Progress
from kvgate.gateway.backends.base import ChoiceStream
from kvgate.gateway.backends.upstream.pooling.request import PoolingRequest
from kvgate.gateway.extras import summed
from kvgate.gateway.generation import ChoiceDelta, GenerateRequest
from kvgate.policies.admission.request import AdmissionRequest


class PooledChoice(ChoiceStream):
    """All the vectors or scores of a request, which come at once."""

    def __init__(self, request: GenerateRequest, sequence: AdmissionRequest, job: PoolingRequest) -> None:
        super().__init__(request, sequence, job, None)
        self._replies = job.replies

    def add(self, progress: Progress) -> None:
        counts = [reply.prompt_tokens for reply in self._replies]
        if all(counts):
            self.prompt_tokens = sum(filter(None, counts))
        self.usage_extras = summed(reply.usage_extras for reply in self._replies)
        self.finish_reason = "stop"
        self.settle()

    def take(self) -> ChoiceDelta:
        outputs = [output for reply in self._replies for output in reply.outputs]
        self._replies.clear()
        return ChoiceDelta(0, None, "stop", pooled=outputs)

    def flush(self) -> None:
        pass

    def settle(self, *, was_refused: bool = False) -> None:
        """Of a caller who left, the estimate of how far it had come stands."""
        done = self.prompt_tokens if self.finish_reason else 0 if was_refused else None
        self.sequence.settle(generated_tokens=0, computed_tokens=done)
