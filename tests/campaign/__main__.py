"""The large campaign: `make campaign`. It exits 1 if a verdict is wrong."""

import argparse
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

from .plan import LARGE, Trial, every_trial


def print_counts(title, verdicts, key):
    rows = defaultdict(Counter)
    for each in verdicts:
        rows[key(each)].update([each.status, "wrong" if each.complaint else "right"])
    print(f"\n{title:<46}{'exit 0':>8}{'exit 1':>8}{'exit 2':>8}{'raised':>8}{'wrong':>8}")
    for name, counts in sorted(rows.items()):
        print(f"{name:<46}" + "".join(f"{counts[each]:>8,}" for each in (0, 1, 2, 3, "wrong")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=LARGE.cases, help="of each op")
    parser.add_argument("--changes", type=int, default=LARGE.changes, help="in each trial")
    parser.add_argument("--only", default="", help="a part of the names of the trials to run")
    args = parser.parse_args()
    trials = every_trial(LARGE._replace(cases=args.cases, changes=args.changes), args.seed)
    with ProcessPoolExecutor() as pool:
        shares = pool.map(Trial.run, [each for each in trials if args.only in each.name])
        verdicts = [each for share in shares for each in share]
    wrong = [each for each in verdicts if each.complaint]
    for each in wrong:
        print(f"WRONG: {each.pair}: {each.kind}: {each.complaint}")
    print_counts("Pair of sides", verdicts, lambda each: each.pair)
    print_counts("Kind of tampering", verdicts, lambda each: each.kind)
    print_counts("In all", verdicts, lambda each: f"{len(verdicts):,} verdicts")
    return 1 if wrong or not verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
