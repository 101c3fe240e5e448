from dataclasses import replace

from kvgate.costs.step import StepCosts, StepWork
from kvgate.engine.channel import Auditing, Cancel, Frames, frame
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.report import Finish, Load, Logprob, Progress, Report, StepTiming

PROGRESS = [Progress(7, [4], 3, 0, 1, Finish.STOP, logprobs=[Logprob(-1.0, ((4, -1.0),))]), Progress(8, (), 0, 0, 0)]
TIMING = StepTiming(StepWork.of([(3, 1)]), 0.1, 0.2)
REPORT = Report(PROGRESS, Load.empty(9), {b"key": True}, 1, 0.2, StepCosts(1, 2, 3, 4, 5), 2, 1, timing=TIMING)


def test_messages_survive_a_cut_at_any_byte():
    messages = [Job(7, [1, 2, 3], 5), Cancel(7), Auditing(True), REPORT, replace(REPORT, timing=None)]
    data = b"".join(map(frame, messages))
    for cut in range(len(data)):
        frames, received = Frames(), []
        for piece in (data[:cut], data[cut:]):
            frames.feed(piece)
            received += frames
        assert received == messages
    assert received[3].timing.work.decode_context == 3
