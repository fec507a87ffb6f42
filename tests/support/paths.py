"""What a process that a test starts can import."""

import os
from pathlib import Path

PYTHONPATH = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
"""The tests' own modules, and the same Repertory as the test has."""
