"""For programs that hold several scenarios, of which the command line names one."""

import sys

from support.reporting import finish


def play(*scenarios):
    """Run the function that the first argument names, with the other arguments."""
    name, *arguments = sys.argv[1:]
    {scenario.__name__: scenario for scenario in scenarios}[name](*arguments)
    finish()
