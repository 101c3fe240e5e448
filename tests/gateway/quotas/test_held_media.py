import pytest

from kvgate.gateway.quotas.held_media import HeldMedia
from kvgate.policies.decisions import Reason, RefusedError


def test_a_tenant_that_holds_its_share_of_media_is_told_to_retry_and_leaves_room_for_others():
    held = HeldMedia(100)
    held.take("greedy", 50)
    with pytest.raises(RefusedError) as raised:
        held.take("greedy", 1)
    assert (raised.value.ruling.reason, raised.value.ruling.retry_after_s) == (Reason.QUEUE_FULL, 1)
    held.take("other", 25)
    held.release("greedy", 50)
    held.take("greedy", 30)
