"""Sessions begun, refused and broken, in the status and the metrics."""

from dataclasses import replace

from kvgate.gateway.telemetry import sessions
from kvgate.policies.admission.session_demand import SessionCounts
from support.telemetry import ACCEPT, STATE, refusal, refused, served, values

FAILED = {"finish_reason": "error", "rulings": [ACCEPT, refusal("backend_unavailable")]}


def turned_away(reason, session, turn):
    return refused(reason, tenant="acme", traffic_class="chat", session=session, turn=turn)


def counts(telemetry, part="recent"):
    found = telemetry.attainment()["classes"]["chat"][part]["sessions"]
    return found["begun"], found["refused"], found["broken"]


def test_only_a_later_turn_that_is_lost_and_not_made_good_breaks_a_session(start):
    telemetry = start()
    for record in [
        *(served(session=b"alone %d" % index) for index in range(100)),
        turned_away("sessions_full", b"new", 1),
        turned_away("queue_full", b"alone", 1),
        *(served(session=b"%d" % index, turn=turn) for index in range(10) for turn in (2, 3)),
        turned_away("quota_exceeded", b"0", 4),
        *[turned_away("kv_pressure", b"1", 4)] * 3,
        served(session=b"2", turn=4, **FAILED),
        turned_away("kv_pressure", b"3", 4),
        served(session=b"3", turn=4, ttft_s=99),
    ]:
        telemetry.record(record)
    assert counts(telemetry) == counts(telemetry, "total") == (10, 1, 2)
    assert values(telemetry, "kvgate_session_events_total", kvgate_class="chat") == [10, 1, 3, 1]
    assert values(telemetry, "kvgate_session_events_total", kvgate_class="bulk") == [0, 0, 0, 0]
    assert values(telemetry, "kvgate_sessions_error_budget_left") == [-3]


def test_a_turn_whose_client_gives_up_before_any_token_breaks_its_session_and_mends_none(start):
    telemetry = start()
    telemetry.record(turned_away("kv_pressure", b"retried", 2))
    for session in (b"retried", b"waited"):
        telemetry.record(served(session=session, turn=2, ttft_s=99, tokens=0, finish_reason="cancelled"))
    assert counts(telemetry) == counts(telemetry, "total") == (2, 0, 2)
    assert values(telemetry, "kvgate_session_events_total", kvgate_class="chat") == [2, 0, 2, 0]


def test_a_later_turn_that_is_rejected_for_its_size_breaks_its_session_until_a_shorter_one_is_served(start):
    telemetry = start()
    telemetry.record(turned_away("prompt_exceeds_class_budget", b"new", 1))
    telemetry.record(turned_away("prompt_exceeds_class_budget", b"gave up", 5))
    telemetry.record(turned_away("exceeds_model_context", b"compacted", 5))
    assert counts(telemetry) == (2, 0, 2)
    telemetry.record(served(session=b"compacted", turn=5))
    assert counts(telemetry) == (2, 0, 1)


def test_the_window_holds_the_sessions_that_had_a_turn_in_it(start, clock):
    telemetry = start()
    for record in (served(session=b"long", turn=2), served(session=b"lost", turn=2, **FAILED)):
        telemetry.record(record)
    telemetry.record(turned_away("sessions_full", b"new", 1))
    for turn in (3, 4):
        clock.now_s += 200
        telemetry.record(served(session=b"long", turn=turn))
    assert (counts(telemetry), counts(telemetry, "total")) == ((1, 0, 0), (2, 1, 1))


def test_the_sessions_that_are_followed_are_bounded(start, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_FOLLOWED", 5)
    telemetry = start()
    for index in range(20):
        telemetry.record(served(session=b"%d" % index, turn=2, **FAILED))
    assert (counts(telemetry), counts(telemetry, "total")) == ((5, 0, 5), (20, 0, 20))


def test_live_sessions_are_summed_over_backends(start):
    held = SessionCounts._make([0] * len(SessionCounts._fields))._replace(live=3, paused=2, kept_tokens=500)
    telemetry = start(states=lambda: dict.fromkeys(("default", "other"), replace(STATE, sessions={"chat": held})))
    assert telemetry.attainment()["classes"]["chat"]["sessions"] == {"live": 6, "paused": 4, "kept_tokens": 1000}
    assert values(telemetry, "kvgate_sessions_kept_tokens") == [1000, 0]
