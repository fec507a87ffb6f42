"""The long simulation: `PYTHONPATH=tests python -m simulation`."""

import argparse
import itertools
import logging
import time
import traceback

from repertory.extensions.testing import Coverage, TrialFailed, crash_everywhere, crash_randomly

from .hardships import with_a_damaged_row, with_a_tiny_cache
from .scenario import EXERCISED, RATES, simulation

HARDSHIPS = {None: simulation, "tiny-cache": with_a_tiny_cache, "damaged-row": with_a_damaged_row}


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("--crashes", type=int, default=100_000, help="stop after this many crash points")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seed", type=int, help="replay one seed, with its traceback")
    parser.add_argument("--rate", type=float, help="the share of commits that crash; by default it varies by seed")
    parser.add_argument("--everywhere", action="store_true", help="crash each seed at every commit, one to a trial")
    parser.add_argument("--failures", type=int, default=1, help="stop after this many failed seeds")
    parser.add_argument("--hardship", choices=list(filter(None, HARDSHIPS)), help="what else goes wrong")
    parser.add_argument("--timeout", type=float, default=300, help="the real seconds after which a trial is hung")
    arguments = parser.parse_args()
    scenario = HARDSHIPS[arguments.hardship]
    logging.getLogger("repertory").setLevel(logging.CRITICAL)  # Planned faults are many; the oracle reads the reports.
    covered, failed, started = Coverage(), [], time.monotonic()
    for seed in itertools.count(arguments.first_seed) if arguments.seed is None else [arguments.seed]:
        before, rate = covered, RATES[seed % len(RATES)] if arguments.rate is None else arguments.rate
        try:
            if arguments.everywhere:
                covered += crash_everywhere(scenario, seed=seed, slow=seed % 2 == 1, timeout=arguments.timeout)
            else:
                covered += crash_randomly(scenario, seeds=[seed], rate=rate, timeout=arguments.timeout)
        except TrialFailed as failure:
            failed.append(seed)
            print(f"Seed {seed}: {failure}" if arguments.seed is None else traceback.format_exc(), flush=True)
        if covered.crashes // 1000 > before.crashes // 1000:
            print(f"Up to seed {seed}: {covered}, {time.monotonic() - started:.0f} s", flush=True)
        if covered.crashes >= arguments.crashes or len(failed) >= arguments.failures:
            break
    for name, count in sorted(EXERCISED.items()):
        print(f"{count:>10,}  {name}")
    print(f"{covered} in {time.monotonic() - started:.0f} s ({time.process_time():.0f} s of CPU), up to seed {seed}.")
    print(f"Failed seeds: {failed}" if failed else "No promise was broken.")
    return bool(failed)


raise SystemExit(main())
