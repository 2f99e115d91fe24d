"""Reads the reports that a job has printed, and the lines of a program that are marked for them."""

import ast
import re

from support.launch import program


def reports_in(output, kind):
    """Each with its indented lines."""
    return re.findall(rf"^osc_rdma: {kind}.*\n(?:  .*\n)*", output, re.MULTILINE)


def lines_named(report, name):
    return {int(line) for line in re.findall(rf"{name}\.py:(\d+)", report)}


def marked_lines(name):
    """For each function of that program that has any, the numbers of its lines that end in `# !`."""
    text = program(name).read_text()
    marked = {number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# !")}
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    return {node.name: own for node in functions if (own := marked & set(range(node.lineno, node.end_lineno + 1)))}
