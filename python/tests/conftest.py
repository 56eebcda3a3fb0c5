import pytest

import nearwire


@pytest.fixture
def ep():
    """A job of one rank, in this process."""
    with nearwire.Endpoint() as endpoint:
        yield endpoint
