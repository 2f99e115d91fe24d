"""The Python blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples_in(pages):
    """`pages` has each page's text by its name."""
    return {
        f"{name}-{number}": code
        for name, text in pages.items()
        for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    }


def current_samples():
    return samples_in({page.name: page.read_text() for page in PAGES})
