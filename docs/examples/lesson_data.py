"""The command line that both lessons share. It guesses nothing about a file."""

import argparse

import numpy as np
import pandas as pd


def read_arguments(description, generated):
    """Return x and y as named series, and the path for a picture or None."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "csv", nargs="?", help="a file with a header; the default is generated data"
    )
    parser.add_argument("--x", help="the name of the feature's column")
    parser.add_argument("--y", help="the name of the target's column")
    parser.add_argument("--sep", default=",", help="the separator of columns")
    parser.add_argument("--decimal", default=".", help="the decimal mark")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--plot", help="save a picture here")
    arguments = parser.parse_args()
    if arguments.csv is None:
        return *generated, arguments.plot

    def stop(problem):
        raise SystemExit(f"{arguments.csv}: {' '.join(str(problem).split())}")

    try:
        # With no header declared, a row that has too many fields is an error and not an index.
        cells = pd.read_csv(
            arguments.csv,
            header=None,
            dtype=str,
            sep=arguments.sep,
            encoding=arguments.encoding,
            keep_default_na=False,
        )
    except (OSError, ValueError, LookupError) as error:
        stop(f"{error}. See --sep and --encoding.")
    cells = cells.fillna("").map(str.strip)
    header, rows = cells.iloc[0].tolist(), cells[1:][(cells[1:] != "").any(axis=1)]
    names = (arguments.x, arguments.y)
    if any(header.count(name) != 1 for name in names) or len(set(names)) < 2:
        stop(f"name two columns with --x and --y. The first line has {header}; see --sep too.")

    def numbers(name):
        text = rows[header.index(name)].rename(name)
        # With a decimal comma, a point marks thousands, and must not pass for a decimal mark.
        swapped = text.str.translate({ord("."): "?"} | {ord(arguments.decimal): "."})
        values = pd.to_numeric(swapped, errors="coerce").astype(float)
        if len(bad := text[~np.isfinite(values)]):
            stop(f"row {bad.index[0]} of {name!r} holds {bad.iloc[0]!r}, no number; see --decimal.")
        return values

    if len(rows) < 5:
        stop(f"it has {len(rows)} rows, and a split needs 5.")
    return *map(numbers, names), arguments.plot
