"""The label command."""

from __future__ import annotations

import threading
import webbrowser
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib.util import find_spec

from ..errors import HybridsError
from ..page.learner import Learner, running_learner
from . import flags
from .output import Result, say

SUMMARY = "label a folder of images in the browser, and save a model"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a folder of images, with or without labels")
    parser.add_argument(
        "--port", type=flags.number(int, 0, 2**16), default=0, metavar="N", help="default: any"
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the page's address")
    parser.add_argument("--backbones", nargs="+", metavar="MODEL", help="as for fit")
    flags.reading(parser, "white, unless that erases the images")
    flags.device(parser, "auto")


def _serve(args: Namespace, learner: Learner) -> None:
    from ..page.options import LabelOptions
    from ..page.server import PageServer, listen
    from ..page.session import Session

    options = LabelOptions(
        source=args.data,
        backbones=args.backbones,
        label_column=args.label,
        group=args.group,
        background=args.background,
        device=args.device,
    )
    with listen(args.port) as listener:
        session = Session(options, learner.ask)
        learner.report_to(session.take, on_end=session.lose_learner)
        server = PageServer(session, listener)
        with suppress(KeyboardInterrupt):
            print(server.address, flush=True)
            say(f"Labels go to {session.book.path} as you give them. Press Ctrl-C to stop.")
            if not args.no_browser:
                once = server.access.address(server.access.ticket)
                # In a thread, since a browser may not return until it is closed.
                threading.Thread(target=webbrowser.open, args=[once], daemon=True).start()
            server.run()
    with session.lock:
        session.refresh()
        labelled = sum(label is not None for label in session.labels)
    say(f"Stopped. {labelled:,} of {len(session.labels):,} images have a label.")


def run(args: Namespace) -> Result:
    if args.json:
        raise HybridsError("label prints only the page's address; leave out --json.")
    if not (find_spec("flask") and find_spec("waitress")):
        raise HybridsError(
            "label needs more packages. In a clone of the repository, run "
            '`pip install ".[label]"`; with a wheel, run `pip install "FILE.whl[label]"`.'
        )

    def serve() -> None:
        with running_learner() as learner:
            _serve(args, learner)

    return Result(document=dict, show=serve)
