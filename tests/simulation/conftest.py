from contextlib import closing

import pytest

from tests.simulation.fakes import FakeTrainer


@pytest.fixture
def trainer(tmp_path):
    with closing(FakeTrainer(tmp_path)) as trainer:
        yield trainer
