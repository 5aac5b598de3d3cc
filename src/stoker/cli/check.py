"""`stoker check`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from stoker.cli.options import Opening
from stoker.cli.sources import Opened
from stoker.core.errors import StokerError
from stoker.core.urls import redact
from stoker.jobs.check import Findings, Problem, check_source, compare


def check_sources(arguments: Sequence[str], opening: Opening) -> int:
    """Print every problem and a summary, and return how many there were."""
    findings: list[Findings] = []

    def problems() -> Iterator[Problem]:
        for argument in arguments:
            try:
                source = Opened(argument, opening).source
            except StokerError as error:
                yield Problem("unreadable", str(error))
            else:
                findings.append((yield from check_source(redact(argument), source)))
        yield from compare(findings)

    counts = Counter[str]()
    for kind, text in problems():
        counts[kind] += 1
        print(f"{kind}: {text}")
    found = ", ".join(f"{count:,} {kind}" for kind, count in counts.items()) or "no problems"
    print(f"Read {sum(len(each.ids) for each in findings):,} records: {found}")
    return counts.total()
