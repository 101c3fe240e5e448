import pytest

from support.checkpoints import write_checkpoint
from support.steering import TinyModel


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return TinyModel(write_checkpoint(tmp_path_factory.mktemp("model")))
