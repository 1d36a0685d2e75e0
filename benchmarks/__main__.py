"""Run benchmark suites, print their tables as Markdown, and save every measurement as JSON.

Peers that are not installed are skipped. The exit status is 1 if losses disagree, and not if a target is missed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import signal
import sys
import time
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.report import Report, machine
from benchmarks.settings import Settings
from benchmarks.suites import SUITES

_SHAPE = ("layers", "width", "tokens")


def main(arguments: list[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    output = args.output or Path("runs/bench/small" if args.small else "runs/bench")
    shape = {name: getattr(args, name) for name in _SHAPE if getattr(args, name)}
    is_standard = not (args.small or args.contenders or shape)
    images = args.images or (Path("docs/images") if is_standard else output)
    settings = Settings(images, args.rounds, args.steps, args.contenders, args.small, shape)
    print(
        f"{machine()}.\n\nEach rank has one thread. Times are medians, with quartiles in brackets. Ratios and "
        "overheads are medians over the rounds, with 95% intervals.\n"
    )
    is_sound = True
    for name in [name for name in SUITES if name != "slow-link"] if "all" in args.suites else args.suites:
        start, report = time.monotonic(), Report(name)
        SUITES[name](settings, report)
        report.finish(output)
        is_sound &= report.is_sound
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return 0 if is_sound else 1


def _parser() -> argparse.ArgumentParser:
    suites = "\n".join(f"  {name:11}{suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{suites}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="+", choices=["all", *SUITES], metavar="SUITE", help="see below, or `all`")
    parser.add_argument("--rounds", type=_positive, help="turns that each contender gets")
    parser.add_argument("--steps", type=_positive, help="timed steps in a turn")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that a suite runs")
    for name in _SHAPE:
        parser.add_argument(f"--{name}", type=_positive, help="in place of the suite's own")
    parser.add_argument("--output", type=Path, help="the folder for JSON and Markdown (default: runs/bench)")
    parser.add_argument("--images", type=Path, help="the folder for plots (default: docs/images, for a standard run)")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["benchmarks.rank", "torch._dynamo", "torch.distributed.fsdp"])
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that namespaces are removed.
    sys.exit(main())
