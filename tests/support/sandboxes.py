import os
import subprocess

import pytest


def require_bubblewrap():
    """Asks bubblewrap itself, so that a broken `Sandbox` fails its tests and does not skip them."""
    tried = subprocess.run("bwrap --unshare-all --ro-bind / / --proc /proc true", shell=True, capture_output=True)
    if tried.returncode:
        give_up = pytest.fail if os.environ.get("REPERTORY_REQUIRE_SERVICES") == "1" else pytest.skip
        give_up(f"bubblewrap does not work here: {tried.stderr.decode().strip()}")
