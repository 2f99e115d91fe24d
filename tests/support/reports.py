"""Reads the reports that a job has printed, and the lines of a program that are marked for them."""

import ast
import re

from support.launch import PROGRAMS


def reports_in(output, kind):
    """Each with its indented lines."""
    return re.findall(rf"^osc_rdma: {kind}.*\n(?:  .*\n)*", output, re.MULTILINE)


def lines_named(report, program):
    return {int(line) for line in re.findall(rf"{program}\.py:(\d+)", report)}


def marked_lines(program):
    """For each function that has any, the numbers of its lines that end in `# !`."""
    text = (PROGRAMS / f"{program}.py").read_text()
    marked = {number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# !")}
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    return {node.name: own for node in functions if (own := marked & set(range(node.lineno, node.end_lineno + 1)))}
