"""rank.py MODULE BODY: one rank of a job that `jobs.job` has started."""

import importlib
import sys
from types import SimpleNamespace

from _pytest.raises import raises

import nearwire


def main(module: str, body: str) -> None:
    # A body needs only `raises`, and the rest of pytest would double a rank's start-up time.
    mark = SimpleNamespace(parametrize=lambda *_, **__: lambda test: test)
    sys.modules["pytest"] = SimpleNamespace(raises=raises, mark=mark)
    importlib.import_module(module)
    with nearwire.Endpoint() as ep:
        sys.modules["jobs"].BODIES[body](ep)
    print(".", end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
