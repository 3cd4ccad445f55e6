"""Harsh random problems through every route. `GRAMFIT_HARSH_PROBLEMS=20000` is the long run."""

import os

import numpy as np
from support.harsh import draw, draw_ridge, judge

COUNT = int(os.environ.get("GRAMFIT_HARSH_PROBLEMS", "600"))


def check(draw, seeds, most_flagged, most_inexact=0.005):
    verdicts = {seed: judge(draw(seed)) for seed in seeds}
    promised = {seed: verdict for seed, verdict in verdicts.items() if verdict.is_promised}
    wrong = [seed for seed, v in promised.items() if not (v.error <= 1e-2 and v.r2_gap <= 1e-5)]
    assert [f"{seed}: {draw(seed)}" for seed in wrong] == []

    inexact = sum(verdict.error > 1e-6 for verdict in promised.values()) / len(seeds)
    flagged = 1 - len(promised) / len(seeds)
    print(f"{inexact:.2%} miss 1e-6, and {flagged:.2%} are flagged")
    assert inexact < most_inexact
    assert flagged < most_flagged
    assert np.isfinite([verdict.error for verdict in promised.values()]).all()


def test_a_fit_is_right_or_flagged_and_seldom_flagged(either_path):
    check(draw, range(COUNT), 0.05)


def test_a_ridge_in_extreme_units_is_right_or_flagged():
    check(draw_ridge, range(COUNT // 2), 0.12, 0.015)
