import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data(pytestconfig):
    if "KEEL_DATA" not in os.environ:
        pytest.skip("set KEEL_DATA to a folder that holds banking77/, gsm8k/ and math500/")
    return pytestconfig.invocation_params.dir / Path(os.environ["KEEL_DATA"])
