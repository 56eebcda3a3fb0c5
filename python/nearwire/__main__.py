"""The `nearwire` command. It must not import NumPy, whose threads the launcher cannot fork with."""

import signal
import sys

from ._native import run_command


def main() -> int:
    # Undoes what Python has set up, which the command would obey and its ranks inherit.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return run_command([sys.executable, "-P", "-m", "nearwire"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
