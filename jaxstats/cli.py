"""The `jaxstats` command."""

import argparse
import dataclasses
import json
import pathlib
import sys
from collections.abc import Sequence

from jaxstats._analysis.audit import audit
from jaxstats._analysis.load import is_part_of_a_log, load
from jaxstats._analysis.report import page
from jaxstats._analysis.run import Run, members
from jaxstats._analysis.signals import Signals
from jaxstats._core.checks import check_number
from jaxstats._core.display import printable
from jaxstats._core.history import NormHistory

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "log",
        help="a run directory, or a JSON (Lines), CSV, TSV, console or TensorBoard log",
    )
    common.add_argument(
        "--key", help="the gradient norm's key (default: found by its name)"
    )
    common.add_argument("--clipped-key", help="the key of the norm after clipping")
    common.add_argument("--loss-key", help="the key of the training loss")
    common.add_argument(
        "--step-key", help="the key of the step, in another trainer's log"
    )
    common.add_argument(
        "--max-grad-norm", type=float, help="the cap that clipped norms must keep to"
    )
    common.add_argument(
        "--spike-window",
        type=int,
        help="earlier norms to compare with (default: 16; adaptive: 48)",
    )
    common.add_argument(
        "--spike-multiplier",
        type=float,
        help="times their median (default: 10; adaptive: 2.5)",
    )
    common.add_argument(
        "--adaptive",
        action="store_true",
        help="let the threshold follow the run's own spread",
    )

    parser = argparse.ArgumentParser(
        prog="jaxstats", description="Check and explain training logs."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    exits = (
        "Exits with 0 if the invariants hold, 1 if one fails, and 2 for unusable input."
    )
    check = commands.add_parser(
        "audit", parents=[common], help="check a log's gradient norms", epilog=exits
    )
    check.add_argument(
        "--allow-non-finite",
        action="store_true",
        help="do not fail on NaN or infinite norms",
    )
    check.add_argument(
        "--fail-on-spike", action="store_true", help="fail if there is a spike"
    )
    check.add_argument("--json", action="store_true", help="print one JSON object")
    report = commands.add_parser(
        "report", parents=[common], help="write one HTML page about a log"
    )
    report.add_argument(
        "-o",
        "--output",
        type=pathlib.Path,
        default="report.html",
        help="default: report.html",
    )
    return parser


def _history(args: argparse.Namespace) -> NormHistory | None:
    given = {
        name: x
        for name in ("spike_window", "spike_multiplier")
        if (x := getattr(args, name)) is not None
    }
    if not (given or args.adaptive):
        return None
    return dataclasses.replace(
        NormHistory.adaptive() if args.adaptive else NormHistory(), **given
    )


def _audit(args: argparse.Namespace, signals: dict[str, Signals]) -> int:
    audits = {label: audit(s) for label, s in signals.items()}
    failures = {
        label: x.failures(args.allow_non_finite, args.fail_on_spike)
        for label, x in audits.items()
    }
    if args.json:
        results = {
            label: x.as_json() | {"failures": failures[label]}
            for label, x in audits.items()
        }
        print(json.dumps(results.get("", {"runs": results}), indent=1, allow_nan=False))
    else:
        for label, x in audits.items():
            verdict = (
                f"FAILED: {'; '.join(failures[label])}."
                if failures[label]
                else "OK: the invariants hold."
            )
            verdict += (
                " The loss was not checked." if x.signals.loss_key is None else ""
            )
            verdict += (
                " Mind the findings above."
                if x.findings and not failures[label]
                else ""
            )
            print(
                printable(f"{args.log} {label}".strip()),
                x.as_text(),
                f"\n{verdict}",
                sep="\n",
            )
    return int(any(failures.values()))


def _report(args: argparse.Namespace, run: Run, signals: dict[str, Signals]) -> int:
    if is_part_of_a_log(args.output, pathlib.Path(args.log)):
        raise ValueError(
            f"{args.output} is the log itself, or part of one. Give -o another file."
        )
    content = page(run, signals)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(content, "utf-8")
    print(printable(f"Wrote {args.output}"))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, and returns its exit code."""
    args = _parser().parse_args(argv)
    try:
        if args.max_grad_norm is not None:
            check_number("--max-grad-norm", args.max_grad_norm)
        names = ("key", "clipped_key", "loss_key", "max_grad_norm")
        options = {name: getattr(args, name) for name in names}
        history, run = _history(args), load(args.log, step_key=args.step_key)
        signals = {
            label: Signals(member, history=history, **options)
            for label, member in members(run).items()
        }
        return (
            _audit(args, signals)
            if args.command == "audit"
            else _report(args, run, signals)
        )
    except (ValueError, OSError, ImportError) as error:
        message = (
            f"{error.filename}: {error.strerror}."
            if isinstance(error, OSError) and error.filename
            else str(error)
        )
        print(f"jaxstats: {printable(message)}", file=sys.stderr)
        return 2
