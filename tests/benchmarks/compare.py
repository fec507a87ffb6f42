"""Runs the workloads, each in a new process, and prints the medians.

Given a folder of peer drivers (one with `run PEER WORKLOAD N`), it interleaves them with ours and prints the ratios.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from chart import bar_chart
from rich.console import Console
from rich.progress import track
from rich.table import Table

AGENT_PEERS = ("pi-durable", "dbos", "langgraph", "langgraph-delta")
ACTOR_PEERS = ("restate", "temporal", "dbos")
SIZES = {"serial": 200, "parallel": 1000, "long": 500, "tree": 100, "recover": 1000, "idle": 1000}
ACTOR_SIZES = {"asks": 2000, "asks-parallel": 5000, "steps": 200}
EXTRAS = ["p50_ms", "first50_ms", "last50_ms", "rss_kb_per_conversation", "wake_seconds", "disk_bytes"]


def commands(workload, peers, against):
    """For each runtime, the command that measures it. Ours comes first, and syncs as the peers do."""
    if workload in ACTOR_SIZES:
        size, theirs = str(ACTOR_SIZES[workload]), ACTOR_PEERS
        ours = {"repertory": [sys.executable, Path(__file__).with_name("actor_workloads.py"), workload, size]}
    else:
        size, theirs = str(SIZES[workload]), AGENT_PEERS
        command = [sys.executable, Path(__file__).with_name("workloads.py"), workload, size]
        ours = {"repertory": command, "repertory, syncing": [*command, "--durability", "power"]}
    return ours | {each: [peers / "run", each, workload, size] for each in theirs if peers and each in against}


def medians(lines):
    return {name: median(line[name] for line in lines) for name in ["per_second", *EXTRAS] if name in lines[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(sizes := SIZES | ACTOR_SIZES)}; by default, all")
    parser.add_argument("--peers", type=Path, help="the folder of peer drivers")
    parser.add_argument("--against", nargs="+", default=[*AGENT_PEERS, *ACTOR_PEERS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the medians here")
    parser.add_argument("--chart", type=Path, help="also draw the throughputs in this SVG file")
    options = parser.parse_args()
    runtimes = {each: commands(each, options.peers, options.against) for each in options.workloads or sizes}
    results = {workload: {runtime: [] for runtime in found} for workload, found in runtimes.items()}
    plan = [(each, runtime) for each in runtimes for _ in range(options.rounds) for runtime in runtimes[each]]
    for workload, runtime in track(plan, "Measuring", console=Console(stderr=True), auto_refresh=False):
        results[workload][runtime].append(json.loads(subprocess.check_output(runtimes[workload][runtime])))
    summary = {workload: {name: medians(lines) for name, lines in found.items()} for workload, found in results.items()}
    table = Table("workload", "runtime", "a second", "Repertory is", "also")
    for workload, found in summary.items():
        for runtime, figures in found.items():
            ratio = found["repertory"]["per_second"] / figures["per_second"]
            also = ", ".join(f"{name} {figures[name]:,}" for name in EXTRAS if name in figures)
            row = (f"{workload} {sizes[workload]}", runtime, f"{figures['per_second']:,.0f}")
            table.add_row(*row, "" if runtime == "repertory" else f"{ratio:.1f}x", also)
        table.add_section()
    Console(width=150).print(table)
    if options.json:
        options.json.write_text(json.dumps(summary, indent=1))
    if options.chart:
        speeds = {
            f"{workload} {sizes[workload]:,}": {runtime: figures["per_second"] for runtime, figures in found.items()}
            for workload, found in summary.items()
        }
        options.chart.write_text(bar_chart(speeds))


if __name__ == "__main__":
    main()
