"""The command's arguments, and what makes them wrong."""

import argparse
import itertools
import math
import random
from pathlib import Path

import numpy as np

import gramfit as gf
from benchmarks.devices import installed
from benchmarks.selections import SELECTIONS
from benchmarks.work import Shape

# The reference factors a matrix of this order.
_MOST_TERMS = 6000
_OWN_SIZE_DEFAULTS = {
    "rows": None,
    "features": [1],
    "degree": [1],
    "batch": [None],
    "dtype": "float64",
    "data": "independent",
}


def _whole_number(text, least=1):
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not (number.is_integer() and number >= least):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(number)


def _sizes(least):
    return lambda text: [*dict.fromkeys(_whole_number(part, least) for part in text.split(","))]


def _new_file(text):
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path


def make_parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Time gramfit beside the peers that are installed, and check every answer.",
    )
    add = parser.add_argument
    described = "; ".join(f"{name}: {text}" for name, text in SELECTIONS.items())
    add("selection", nargs="?", choices=SELECTIONS, help=described)
    add("-k", metavar="WORD", dest="word", default="", help="only the jobs with this in their name")
    add("--list", action="store_true", help="name the jobs, and run nothing")
    add("--csv", type=_new_file, metavar="FILE", help="write a row for each contestant")
    add("--chart", type=_new_file, metavar="FILE", help="draw a .png, .svg or .pdf")
    add("--shrink", type=_whole_number, metavar="N", help="divide the rows or problems by N")
    add("--once", action="store_true", help="check the answers from one cold run of each")
    add("--seed", type=lambda text: _whole_number(text, 0), help="repeat a sweep's shapes")
    add("--backends", metavar="NAMES", help="for kernels or --rows, as in numpy,cupy,torch:cuda")
    add("--rehearse", action="store_true", help="run the gpu selection, small, on the CPU")

    add = parser.add_argument_group(
        "your own sizes", "A list, as in --rows 1e5,1e6, runs every combination."
    ).add_argument
    add("--rows", type=_sizes(2), metavar="N", help="rows in each problem")
    add("--features", type=_sizes(1), metavar="F", help="default 1")
    add("--degree", type=_sizes(1), metavar="D", help="default 1")
    add("--batch", type=_sizes(1), metavar="B", help="independent problems in one call")
    add("--dtype", choices=["float64", "float32"], help="default float64")
    add("--data", choices=["independent", "correlated", "skewed"], help="default independent")
    return parser


def _read_own_sizes(parser, arguments):
    for name, default in _OWN_SIZE_DEFAULTS.items():
        setattr(arguments, name, getattr(arguments, name) or default)
    sizes = (arguments.rows, arguments.features, arguments.degree, arguments.batch)
    arguments.shapes = list(itertools.starmap(Shape, itertools.product(*sizes)))
    for shape in arguments.shapes:
        if max(shape.features, shape.degree) >= _MOST_TERMS or shape.terms > _MOST_TERMS:
            parser.error(
                f"{shape.features:,} features at degree {shape.degree:,} make over "
                f"{_MOST_TERMS:,} terms, which is too many to check"
            )


def _read_backends(parser, arguments):
    if arguments.backends and arguments.selection not in (None, "kernels"):
        parser.error(f"{arguments.selection} has its own backends, so leave out --backends")
    names = (arguments.backends or "numpy").split(",")
    arguments.backends = tuple(dict.fromkeys(map(str.strip, names)))
    for backend in arguments.backends:
        try:
            gf.asarray(np.zeros(1), backend)
        except (ValueError, RuntimeError) as error:
            parser.error(f"{error} These can run: {', '.join(gf.available_backends())}.")


def parse(parser, words):
    arguments = parser.parse_args(words)
    own = [f"--{name}" for name in _OWN_SIZE_DEFAULTS if getattr(arguments, name)]
    if arguments.selection and own:
        parser.error(f"{arguments.selection} has its own sizes, so leave out {', '.join(own)}")
    if not (arguments.selection or arguments.rows or arguments.list):
        parser.error(f"give --rows, or one of {', '.join(SELECTIONS)}")
    if arguments.rehearse and arguments.selection != "gpu":
        parser.error("--rehearse goes with gpu")
    if arguments.seed is None:
        arguments.seed = random.randrange(10**6)
    elif arguments.selection != "sweep":
        parser.error("--seed goes with sweep")
    if arguments.chart and arguments.chart.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--chart must end in .png, .svg or .pdf")
    if arguments.chart and not installed("matplotlib"):
        parser.error("--chart needs matplotlib")
    if arguments.rows:
        _read_own_sizes(parser, arguments)
    _read_backends(parser, arguments)
    arguments.shrink = arguments.shrink or (10_000 if arguments.rehearse else 1)
    arguments.once |= arguments.rehearse
    return arguments
