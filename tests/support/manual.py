"""The Python blocks of the manual."""

import re


def samples_in(pages):
    """`pages` has each page's text by its name."""
    return {
        f"{name}-{number}": code
        for name, text in pages.items()
        for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    }
