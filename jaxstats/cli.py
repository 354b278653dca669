"""The `jaxstats` command."""

import argparse
import contextlib
import dataclasses
import json
import pathlib
import sys
from collections.abc import Sequence
from time import sleep

from jaxstats._analysis.audit import audit
from jaxstats._analysis.diagnose import each_guard
from jaxstats._analysis.diagnosis import Diagnosis
from jaxstats._analysis.load import is_part_of_a_log, load
from jaxstats._analysis.report import page
from jaxstats._analysis.run import Run, members
from jaxstats._analysis.signals import Signals
from jaxstats._core.checks import check_number
from jaxstats._core.display import printable
from jaxstats._core.history import NormHistory

__all__ = ["main"]


_FOLLOW_SECONDS = 2.0


def _log_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    add = parser.add_argument
    add("log", help="a run directory, or a JSON, CSV, console or TensorBoard log")
    add("--key", help="the gradient norm's key (default: found by its name)")
    add("--loss-key", help="the key of the training loss")
    add("--step-key", help="the key of the step, in another trainer's log")
    add("--max-grad-norm", type=float, help="the cap that clipped norms must keep to")
    return parser


def _norm_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, parents=[_log_flags()])
    add = parser.add_argument
    add("--clipped-key", help="the key of the norm after clipping")
    add("--spike-window", type=int, help="norms to compare with (16; adaptive: 48)")
    add("--spike-multiplier", type=float, help="times their median (10; adaptive: 2.5)")
    add("--adaptive", action="store_true", help="let the threshold follow the spread")
    return parser


def _parser() -> argparse.ArgumentParser:
    common = _norm_flags()
    parser = argparse.ArgumentParser(
        prog="jaxstats", description="Check and explain training logs."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    diagnose = commands.add_parser(
        "diagnose",
        parents=[_log_flags()],
        help="say what is wrong with a run, and what to try",
        epilog="Exits with 1 for a serious finding, 2 for unusable input, and else 0.",
    )
    diagnose.add_argument("--json", action="store_true", help="print one JSON object")
    diagnose.add_argument(
        "--follow", action="store_true", help="go on as the run grows, until it ends"
    )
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


def _diagnose(args: argparse.Namespace) -> int:
    def diagnosed(run: Run) -> Diagnosis:
        return Diagnosis(
            run, each_guard(run, args.key, args.loss_key, args.max_grad_norm)
        )

    def show(diagnosis: Diagnosis) -> None:
        indent = None if args.follow else 1  # Following prints one object on each line.
        print(
            json.dumps(diagnosis.as_json(), indent=indent)
            if args.json
            else diagnosis.as_text(),
            flush=True,
        )

    show(diagnosis := diagnosed(load(args.log, step_key=args.step_key)))
    seen = set(diagnosis.items())
    with contextlib.suppress(KeyboardInterrupt):
        while args.follow and diagnosis.run.status in ("running", None):
            sleep(_FOLLOW_SECONDS)
            diagnosis = diagnosed(diagnosis.run.refresh())
            news = [text for key, text in diagnosis.items().items() if key not in seen]
            seen |= diagnosis.items().keys()
            if diagnosis.run.status not in ("running", None):
                news.append(diagnosis.heading())
            if news and args.json:
                show(diagnosis)
            elif news:
                print("", *news, sep="\n", flush=True)
    return int(diagnosis.is_serious)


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
            title = printable(f"{args.log} {label}".strip())
            print(f"{title}\n{x.as_text()}\n\n{printable(x.verdict(failures[label]))}")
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
        if args.command == "diagnose":
            return _diagnose(args)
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
