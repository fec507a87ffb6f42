"""One process of the shop: `python -m repertory.hosts.demo SETTINGS`."""

import asyncio
import json
import os
import sys
import threading

from .shop import Settings, Shop


def _die_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


threading.Thread(target=_die_with_parent, daemon=True).start()
asyncio.run(Shop(Settings(**json.loads(sys.argv[1]))).run())
