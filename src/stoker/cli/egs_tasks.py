"""The options that run `stoker egs` commands as tasks. Kaldi's names for the commands do not have them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker import egs
from stoker.cli.egs_options import Option, integer

if TYPE_CHECKING:
    from stoker.egs.summary import Summary

_OWN = "stoker"  # No kind of egs, so no link offers the option.

TASK_OPTIONS = {
    "parts": Option(integer, "how many parts there are; JOB in a name stands for 1, 2, ...", only=_OWN),
    "jobs": Option(integer, "run the parts on so many processes here (1)", only=_OWN),
    "scheduler": Option(str, "run the parts on the Dask cluster at this address", only=_OWN),
}


def in_parts(
    run: Callable[..., "Summary"], title: str, outputs: slice, /, *arguments: str, **options: Any
) -> "Summary":
    """Call `run` or, given `parts`, make a task of it for each. `outputs` are the arguments that it writes."""
    if options.keys().isdisjoint(TASK_OPTIONS):
        return run(*arguments, **options)
    from stoker.egs.parts import run_parts
    from stoker.jobs.executors import executor_for

    if "parts" not in options:
        raise ValueError("--jobs and --scheduler share out parts; say how many there are with --parts")
    parts = options.pop("parts")
    with executor_for(options.pop("jobs", 1), options.pop("scheduler", None)) as executor:
        if executor and title in ("get", "normalize"):
            options.setdefault("processes", 1)
        return run_parts(
            title,
            run,
            arguments,
            options,
            first_output=outputs.start,
            seeded=title != "normalize",
            parts=parts,
            executor=executor,
        )


def shuffle_all(*arguments: str, **options: Any) -> "Summary":
    return egs.shuffle_all(arguments[:-1], arguments[-1], allow_commands=True, **options)
