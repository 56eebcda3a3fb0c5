"""The first use of NumPy's C API runs Python code, which Ctrl-C may interrupt."""

import sys

import pytest
from jobs import run

# `again` repeats a step that Ctrl-C has interrupted. That comes while NumPy's version is parsed.
INTERRUPTED = """
import nearwire, signal, sys

def press_ctrl_c(frame, event, _):
    if event == "call" and frame.f_code.co_qualname == "NumpyVersion.__init__":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)

def again(step):
    try:
        return step()
    except KeyboardInterrupt:
        print("interrupted")
        return step()

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.setprofile(press_ctrl_c)
"""
EXCHANGE = """
ep = again(nearwire.Endpoint)
import numpy
again(lambda: ep.send_pickled(0, 0, numpy.ones(1 << 12)))
print(again(ep.recv_pickled).size, ep.try_probe())
"""


@pytest.mark.parametrize(
    ("program", "output"),
    [
        ("import numpy" + EXCHANGE, "4096 None"),
        (EXCHANGE, "4096 None"),
        ("print(again(lambda: nearwire.located('f8')).itemsize)", "16"),
    ],
    ids=["numpy-first", "endpoint-first", "no-endpoint"],
)
def test_ctrl_c_while_numpy_is_loaded_is_a_keyboard_interrupt(program: str, output: str) -> None:
    done = run(sys.executable, "-c", INTERRUPTED + program)
    assert (done.stdout, done.stderr) == (f"interrupted\n{output}\n", "")
