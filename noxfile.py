"""Tasks that run in environments of their own. `nox -l` lists them."""

import os
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint"]
nox.options.reuse_venv = "yes"


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests on every CPU backend."""
    session.install("-e", ".[test,backends]")
    session.run("pytest", "-n", "auto", "--every-case", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and types."""
    session.install("-e", ".[lint,plot]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
def bench(session: nox.Session) -> None:
    """Run `python -m benchmarks` with every peer: the targets, or the arguments after `--`."""
    session.install("-e", ".[bench]")
    session.run("python", "-m", "benchmarks", *(session.posargs or ["targets"]))


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"])
def package(session: nox.Session, source: str) -> None:
    """Install a wheel, or the last commit by its git URL, and run the demo elsewhere."""
    root, away = Path.cwd(), Path(session.create_tmp()).resolve()
    if source == "wheel":
        session.run(
            "python", "-m", "pip", "wheel", "--no-deps", "--quiet", "-w", os.fspath(away), "."
        )
        session.install(os.fspath(next(away.glob("gramfit-*.whl"))))
    else:
        session.install(f"git+{root.as_uri()}")
    with session.chdir(away):
        session.run("python", "-m", "gramfit")
