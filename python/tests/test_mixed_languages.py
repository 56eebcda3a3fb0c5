"""A Python rank beside the Rust rank of `mixed/rank.rs`. As a program, it is the Python rank."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import COMMAND, run

import nearwire

HERE = Path(__file__).parent


def build_rust_rank(program: Path) -> None:
    """Links the library that the package's latest debug build has left, which takes a second."""
    folder = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent / "target"), "debug/deps")
    library = max(folder.glob("libnearwire-*.rlib"), key=os.path.getmtime, default=None)
    assert library, f"there is no debug build of the package in {folder}"
    options = "--edition=2024", f"-Ldependency={folder}", f"--extern=nearwire={library}"
    done = run("rustc", *options, "-Cstrip=debuginfo", HERE / "mixed/rank.rs", "-o", program)
    assert done.returncode == 0, done.stderr


def test_python_and_rust_agree_on_item_types_and_refuse_different_ones(tmp_path: Path) -> None:
    build_rust_rank(rust := tmp_path / "rank")
    choose = f'[ "$PMI_RANK" = 1 ] && exec {rust}; exec {sys.executable} {__file__}'
    done = run(COMMAND, "run", "-n", "2", "--", "sh", "-c", choose)
    assert done.returncode == 0, done.stderr


def python_rank(ep: nearwire.Endpoint) -> None:
    # The Rust rank has float64 in these three. A broadcast's root only sends, and sees no error.
    with pytest.raises(nearwire.Invalid, match="item type"):
        ep.allreduce(np.array([1, 2], np.int64))
    ep.broadcast(0, np.array([1, 2], np.int64))
    with pytest.raises(nearwire.Invalid, match="item type"):
        ep.broadcast(1, np.zeros(2, np.int64))

    ep.allreduce(counts := np.array([1, 2], np.int64))
    assert counts.tolist() == [11, -18]
    ep.broadcast(0, np.array([0.5, 1.5]))
    ep.broadcast(1, counts)
    assert counts.tolist() == [7, 8]


if __name__ == "__main__":
    with nearwire.Endpoint() as endpoint:
        python_rank(endpoint)
