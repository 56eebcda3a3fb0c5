import faulthandler

import pytest
from jobs import DEADLINE

import nearwire


@pytest.fixture
def ep():
    """A job of one rank, in this process."""
    faulthandler.dump_traceback_later(DEADLINE, exit=True)
    with nearwire.Endpoint() as endpoint:
        yield endpoint
    faulthandler.cancel_dump_traceback_later()
