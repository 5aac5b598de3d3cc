"""The command line: argument parsing and printing only."""

import sys


def main() -> None:
    """Run the `stoker` command."""
    try:
        if sys.argv[1:2] == ["egs"]:  # Kaldi's option syntax, and no time for Typer's import.
            from stoker.cli.egs import main as egs_main

            sys.exit(egs_main(sys.argv[2:]))
        from stoker.cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)
