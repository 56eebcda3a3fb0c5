"""rank.py MODULE BODY: one rank of a job that `jobs.job` has started."""

import importlib
import sys

import nearwire


def main(module: str, body: str) -> None:
    importlib.import_module(module)
    with nearwire.Endpoint() as ep:
        sys.modules["jobs"].BODIES[body](ep)
    print(".", end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
