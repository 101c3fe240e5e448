import pytest

from support.batches import QUICK
from support.server import CHAT, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    classes = {"chat": CHAT | {"max_prompt_tokens": 4000, "max_output_tokens": 8}}
    limits = QUICK | {"tenant_stored_objects": 10**6}
    with serving(tmp_path_factory.mktemp("any"), limits=limits, traffic_classes=classes) as server:
        yield server
