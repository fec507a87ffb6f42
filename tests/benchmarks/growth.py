"""The workloads at larger sizes, with power-safe commits and on PostgreSQL. Prints one JSON line of medians for each.

    PYTHONPATH=tests python tests/benchmarks/growth.py [--rounds 3]

Each measurement is a new process, and the rounds are interleaved. It starts a PostgreSQL server of its own.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from support.postgres import PostgresServer, find_binaries

CASES = [
    "parallel 1000",
    "parallel 1000 --durability power",
    "parallel 1000 --store {postgres}",
    "parallel 10000",
    "tree 100",
    "tree 1000",
    "tree 5000",
    "long 5000",
    "idle 1000",
    "idle 100000",
]


def measure(case, server):
    arguments = case.format(postgres=server.new_database()).split()
    return json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("workloads.py"), *arguments]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    server = PostgresServer(find_binaries())
    try:
        server.create()
        server.start()
        results = [[measure(case, server) for case in CASES] for _ in range(rounds)]
    finally:
        server.remove()
    for case, lines in zip(CASES, zip(*results, strict=True), strict=True):
        numbers = [name for name, value in lines[0].items() if not isinstance(value, str)]
        print(json.dumps({"case": case, **{name: median(line[name] for line in lines) for name in numbers}}))


if __name__ == "__main__":
    main()
