import pytest

from arl_trainer.core.ranks import Ranks
from tests.support.runs import train
from tests.support.tiny import THINKING, save_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def thinking_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("thinking"), template=THINKING)


@pytest.fixture(scope="session")
def cloned(tiny_model, tmp_path_factory):
    """A tiny model that knows the reply format."""
    return train(tiny_model, tmp_path_factory.mktemp("cloned"), run__steps=0, sft__steps=30, sft__lr=2e-3) / "model"


@pytest.fixture
def ranks():
    lone = Ranks.from_environment()
    with lone.connected():
        yield lone
