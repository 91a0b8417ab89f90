"""Reads what a compiled program launches inside its loops."""

import re

_LAUNCH = re.compile(r"= (.*?) (fusion|sort|custom-call|copy)\(")
_CALLED = re.compile(r"(?:body|branch_computations|(?:true|false)_computation)=(\{[^}]*|%[\w.\-]+)")


def instructions_in_loops(text):
    """Yields the instructions of every loop's body, and of the branches and loops inside it."""
    computations = dict(re.findall(r"^(%[\w.\-]+) [^\n]*\{\n(.*?)^\}", text, re.DOTALL | re.M))
    waiting = re.findall(r" while\(.*body=(%[\w.\-]+)", text)
    seen = set()
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        yield from computations[name].splitlines()
        for called in _CALLED.findall(computations[name]):
            waiting += re.findall(r"%[\w.\-]+", called)


def integer_launches(text):
    """Returns the launches in loops whose results are only integers or booleans."""
    lines = []
    for line in instructions_in_loops(text):
        launch = _LAUNCH.search(line)
        if launch and not re.search(r"f\d+\[", launch[1]):
            lines.append(line)
    return lines
