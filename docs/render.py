"""Run the manual's examples, and write their printed output and their pictures into the manual.

python docs/render.py

The output of a `python` block goes into the `text` block that follows it. A picture that an example
saves is copied to `docs/images` if a page shows it. The tests check that both are up to date.
"""

import contextlib
import io
import re
import shutil
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
EXAMPLE = re.compile(r"(```python\n(.*?)```\n)(?:\n```text\n.*?```\n)?", re.DOTALL)


def rendered(page, folder):
    """Return a page's text with the present output of its examples, which run in `folder`."""
    variables = {}

    def with_output(match):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(match[2], str(page), "exec"), variables)
        plt.close("all")
        lines = [line.rstrip() for line in printed.getvalue().splitlines()]
        return match[1] + f"\n```text\n{'\n'.join(lines)}\n```\n" * bool(lines)

    with contextlib.chdir(folder):
        return EXAMPLE.sub(with_output, page.read_text("utf-8"))


def pictures(page):
    """Return the file names of the pictures that a page's examples make and that it shows."""
    text = page.read_text("utf-8")
    return [name for name in re.findall(r"images/([\w-]+\.png)", text) if f'"{name}"' in text]


if __name__ == "__main__":
    plt.switch_backend("agg")
    for page in PAGES:
        with tempfile.TemporaryDirectory() as folder:
            page.write_text(rendered(page, folder), "utf-8")
            for name in pictures(page):
                shutil.copyfile(Path(folder, name), DOCS / "images" / name)
