"""What `help` shows, and which methods take a callable."""

import inspect

import numpy as np
import pytest

import nearwire


def test_every_default_is_shown_as_its_value() -> None:
    for owner in nearwire, nearwire.Endpoint, nearwire.Request:
        for name, routine in inspect.getmembers(owner, inspect.isroutine):
            if name.startswith("_"):
                continue
            for parameter in inspect.signature(routine).parameters.values():
                assert parameter.default is not ..., f"{parameter.name} of {name}"
                assert parameter.name != "op" or parameter.default == "sum", name


@pytest.mark.parametrize(
    "name", ["allreduce", "reduce", "reduce_scatter", "scan", "exclusive_scan"]
)
def test_a_started_reduction_refuses_a_callable(ep: nearwire.Endpoint, name: str) -> None:
    root = [0] if name == "reduce" else []
    with pytest.raises(TypeError, match="cannot take a callable.*without `start_`"):
        getattr(ep, f"start_{name}")(*root, np.ones(1), np.ones(1), op=max)
