"""How long a cluster's partitions go unserved after each fault, at the default lease. It needs root, for namespaces.

Usage: python tests/benchmarks/takeover.py [ROUNDS]

It exits with 1 if a takeover was over its limit.
"""

import asyncio
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.clusters import site

LIMITS = {"SIGKILL": 2, "SIGSTOP": 15, "network cut": 15}


async def main(rounds):
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        async with site(Path(folder)) as cluster:
            async with cluster.under_load():
                for _ in range(rounds):
                    async for fault, seconds in cluster.through_faults():
                        times[fault].append(seconds)
            endings = await cluster.audit()
    for fault, each in times.items():
        print(f"{fault:28} median {median(each):5.2f} s   worst {max(each):5.2f} s   of {len(each)}")
    print(
        f"{endings.total():,} submissions, each answered once. {endings['cut off']} calls were cut off, none repeated."
    )
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    if late := [f"{fault} took over {limit} s." for fault, limit in LIMITS.items() if max(times[fault]) >= limit]:
        sys.exit(" ".join(late))


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 3))
