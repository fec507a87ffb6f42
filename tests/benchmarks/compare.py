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

SIZES = {"serial": 200, "parallel": 1000, "long": 500, "tree": 100, "recover": 1000, "idle": 1000}
PEERS = ["pi-durable", "dbos", "langgraph", "langgraph-delta"]
EXTRAS = ["p50_ms", "first50_ms", "last50_ms", "rss_kb_per_conversation", "wake_seconds", "disk_bytes"]


def measure(folder, runtime, workload):
    driver = [sys.executable, Path(__file__).with_name("workloads.py")]
    command = [*(driver if runtime == "repertory" else [folder / "run", runtime]), workload, str(SIZES[workload])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def medians(lines):
    return {name: median(line[name] for line in lines) for name in ["per_second", *EXTRAS] if name in lines[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(SIZES)}; by default, all")
    parser.add_argument("--peers", type=Path, help="the folder of peer drivers")
    parser.add_argument("--against", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the medians here")
    parser.add_argument("--chart", type=Path, help="also draw the throughputs in this SVG file")
    options = parser.parse_args()
    runtimes = ["repertory", *(options.against if options.peers else [])]
    results = {workload: {runtime: [] for runtime in runtimes} for workload in options.workloads or SIZES}
    plan = [(workload, runtime) for workload in results for _ in range(options.rounds) for runtime in runtimes]
    for workload, runtime in track(plan, "Measuring", console=Console(stderr=True), auto_refresh=False):
        results[workload][runtime].append(measure(options.peers, runtime, workload))
    summary = {workload: {name: medians(lines) for name, lines in found.items()} for workload, found in results.items()}
    table = Table("workload", "runtime", "runs/s", "Repertory is", "also")
    for workload, found in summary.items():
        for runtime, figures in found.items():
            ratio = found["repertory"]["per_second"] / figures["per_second"]
            also = ", ".join(f"{name} {figures[name]:,}" for name in EXTRAS if name in figures)
            row = (f"{workload} {SIZES[workload]}", runtime, f"{figures['per_second']:,.0f}")
            table.add_row(*row, "" if runtime == "repertory" else f"{ratio:.1f}x", also)
        table.add_section()
    Console(width=150).print(table)
    if options.json:
        options.json.write_text(json.dumps(summary, indent=1))
    if options.chart:
        speeds = {
            f"{workload} {SIZES[workload]:,}": {runtime: figures["per_second"] for runtime, figures in found.items()}
            for workload, found in summary.items()
        }
        options.chart.write_text(bar_chart(speeds))


if __name__ == "__main__":
    main()
