"""The commands of `stoker`. Each imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import json
import logging
import os
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import stoker
from stoker.cli.options import Jobs, Opening, Scheduler, Sources, reads_sources
from stoker.core.errors import StokerError
from stoker.formats.registry import BUILT_IN
from stoker.io.publishing import exiting_on_signals

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
_UsageError: Any = typer.BadParameter.__base__  # Click's or Typer's own, by version.


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stoker {stoker.__version__}")
        raise typer.Exit


@app.callback()
def _stoker(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Turn speech, sequence and image corpora into training batches."""


@app.command()
def demo() -> None:
    """Make a small corpus and read it."""
    from stoker.cli.demo import run_demo

    for text in run_demo():
        print(text, flush=True)


@app.command()
@reads_sources
def inspect(
    sources: Sources,
    opening: Opening,
    key: Annotated[str | None, Option(metavar="ID", help="Show this record.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for scripts.")] = False,
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Draw a record, an eg, or a grid of images.")
    ] = None,
) -> None:
    """Show streams, counts, hours, rates and speakers, or explain egs."""
    from stoker.cli.inspect import inspect_sources

    facts, words = inspect_sources(sources, opening, key, plot)
    print(json.dumps(facts, indent=2) if as_json else words)


@app.command()
@reads_sources
def bench(
    sources: Sources,
    opening: Opening,
    max_frames: Annotated[
        int | None, Option(min=1, metavar="N", help="Buckets of at most N padded frames.")
    ] = None,
    size: Annotated[int | None, Option(min=1, metavar="N", help="Batches of N records.")] = None,
    frames: Annotated[int | None, Option(min=1, metavar="N", help="Batches of N single frames.")] = None,
    truncate: Annotated[
        int | None, Option(min=1, metavar="N", help="Cut records into pieces of N frames, in --size slots.")
    ] = None,
    shuffle: Annotated[bool, Option(help="Read in random order.")] = True,
    window_frames: Annotated[
        int | None, Option(min=1, metavar="N", help="Shuffle within windows of N frames.")
    ] = None,
    threads: Annotated[
        int | None, Option(min=0, metavar="N", help="Reading threads; by default one for each core.")
    ] = None,
) -> None:
    """Read one epoch and print its statistics."""
    from stoker.cli.bench import batchable, choose_packer, read_epoch
    from stoker.cli.sources import Opened, joined

    opened = [Opened(source, opening) for source in sources]
    source = batchable(joined(opened))
    if opened[0].format == "cntk" and not (max_frames or size or frames or truncate):
        config = opened[0].config.settings
        frames, truncate = 256 if config.frame_mode else None, config.truncation_length or None
    packer = choose_packer(source, max_frames, size, frames, truncate)
    reader = stoker.Reader(
        source, packer, shuffle=shuffle, window_frames=window_frames, threads=threads, world_size=1
    )
    print(f"{packer}\n{read_epoch(reader, source)}")


@app.command()
@reads_sources
def check(sources: Sources, opening: Opening) -> None:
    """Read everything, and list bad records, NaNs, duplicate ids, unequal lengths and missing partners."""
    from stoker.cli.check import check_sources

    raise typer.Exit(1 if check_sources(sources, opening) else 0)


@app.command()
@reads_sources
def index(
    sources: Sources,
    opening: Opening,
    save: Annotated[
        bool, Option("--save", help="Write the index into the corpus's folder, for every copy of that.")
    ] = False,
    jobs: Jobs = 1,
    scheduler: Scheduler = None,
) -> None:
    """Build the index of each source, and cache or save it, so that training starts at once."""
    from stoker.cli.index import index_source

    with stoker.indexing(jobs=jobs, scheduler=scheduler):
        for source in sources:
            print(index_source(source, opening, save=save), flush=True)


@app.command()
@reads_sources
def convert(
    sources: Sources,
    destination: Annotated[
        str,
        Argument(
            metavar="DEST",
            help="A file ending in .ark, .htk, .ctf, .cbf, .tar or .parquet, a Kaldi wspecifier, or "
            f"FORMAT:FOLDER ({', '.join(name for name, row in BUILT_IN.items() if row.writer)}).",
        ),
    ],
    opening: Opening,
    stream: Annotated[
        list[str] | None, Option(metavar="NAME", help="Write only this stream; repeatable.")
    ] = None,
    parts: Annotated[int, Option(min=1, metavar="N", help="Split into N parts, each a task.")] = 1,
    shuffle: Annotated[bool, Option("--shuffle", help="Write the records in random order.")] = False,
    seed: Annotated[int, Option(metavar="N", help="The seed of that order.")] = 0,
    compress: Annotated[
        bool, Option("--compress", help="Compress Kaldi matrices, which rounds them.")
    ] = False,
    jobs: Jobs = 1,
    scheduler: Scheduler = None,
) -> None:
    """Write sources as Kaldi tables, HTK, CTF, CBF, WebDataset shards, Parquet or Shar."""
    from stoker.cli.sources import Opened, joined

    with stoker.indexing(jobs=jobs, scheduler=scheduler) as executor:
        source = joined([Opened(source, opening) for source in sources])
        files = stoker.convert(
            source,
            destination,
            streams=stream,
            parts=parts,
            shuffle=shuffle,
            seed=seed,
            compress=compress,
            executor=executor,
        )
    print(
        f"Wrote {', '.join(files[:4])}" + (f" and {len(files) - 4} more" if len(files) > 4 else ""),
        file=sys.stderr,
    )


@app.command("compile")
def compile_() -> None:
    """Compile every kernel now, as for a container image, so that no first run waits."""
    from stoker.core.compiling import compile_kernels

    print(f"{compile_kernels():,} kernels are ready")


@app.command(
    add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
def egs(context: typer.Context) -> None:
    """Copy, shuffle, merge, combine and make Kaldi egs."""
    from stoker.cli.egs import main

    raise typer.Exit(main(context.args))


def run() -> None:
    """Run a command, and turn the mistakes that users make into one line."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Our own threads use the cores.
    gc.set_threshold(100_000)  # Importing Numba makes many objects and next to no garbage.
    atexit.register(gc.freeze)  # Spares a last collection.
    logging.basicConfig(format="warning: %(message)s")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # Ids can be in any encoding.
    try:
        with exiting_on_signals():
            status = app(sys.argv[1:] or ["--help"], prog_name="stoker", standalone_mode=False)
        sys.stdout.flush()
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "stoker"
        print(f"error: {error.format_message()} (see {command} --help)", file=sys.stderr)
        status = 2
    except BrokenPipeError:  # As under `| head`. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except (StokerError, ValueError, OSError, ImportError) as error:
        if os.environ.get("STOKER_TRACEBACK"):
            raise
        if isinstance(error, OSError) and error.filename and error.strerror:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {error}")
    sys.exit(status)
