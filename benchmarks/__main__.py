"""Time stoker beside its peers. The peers are looked for in $STOKER_PEERS."""

import argparse
import importlib
import pkgutil
from pathlib import Path

from benchmarks import report
from benchmarks.harness import HERE, measure


def describe(name, result):
    ours = result["stoker"]
    extra = {
        key: value for key, value in ours.items() if key not in ("seconds", "memory_mb", "work", "range")
    }
    line = f"{name}: stoker {ours['seconds']:.3f} s, {ours['memory_mb']:.0f} MB {extra or ''}"
    for peer, theirs in result["peers"].items():
        ratio = theirs["seconds"] / ours["seconds"]
        line += f"\n    {ratio:5.2f}x {peer}: {theirs['seconds']:.3f} s, {theirs['memory_mb']:.0f} MB"
    return line + (f"\n    target {result['target']}x" if result["target"] else "")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="suites, or prefixes of SUITE/JOB (default: all)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of stoker and of the fastest peer")
    parser.add_argument("--no-peers", action="store_true", help="time stoker alone")
    parser.add_argument("--prepare", action="store_true", help="only make the data")
    parser.add_argument("--write", action="store_true", help="put the figures into docs/performance.md")
    parser.add_argument("--work", type=Path, default=Path("~/.cache/stoker-benchmarks").expanduser())
    args = parser.parse_args()
    for suite in (module.name for module in pkgutil.iter_modules([str(HERE / "suites")])):
        if args.names and suite not in {name.partition("/")[0] for name in args.names}:
            continue
        for job in importlib.import_module(f"benchmarks.suites.{suite}").jobs(args.work / suite):
            name = f"{suite}/{job.name}"
            if args.names and not name.startswith(tuple(args.names)):
                continue
            if args.prepare:
                if job.prepare:
                    job.prepare()
                continue
            result = measure(job, args.repeats, not args.no_peers)
            print(describe(name, result), flush=True)
            if args.write:
                report.record(name, result)
    if args.write:
        report.write()


main()
