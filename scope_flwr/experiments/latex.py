"""Make text safe for LaTeX, and set a table's cells."""

import re
from collections.abc import Collection

from scope_flwr.experiments import marks

PREAMBLE = r"% Needs \usepackage{booktabs,graphicx}."

_GREEK = "alpha beta gamma delta varepsilon eta theta lambda mu rho sigma tau"
_ESCAPES = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': "''",
    # At the start of a row, these two would be read as part of the line break before them.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    marks.IN_EVERY_RUN: r"$^\dagger$",
    marks.IN_SOME_RUNS: r"$^\ddagger$",
}
_ESCAPES |= {c: f"$\\{name}$" for c, name in zip("αβγδεηθλμρστ", _GREEK.split(), strict=True)}


def escaped(text: str) -> str:
    """The text on one line, such that LaTeX prints it and obeys none of it."""
    line = "".join(_ESCAPES.get(c, c) if c.isprintable() else " " for c in text)
    return re.sub("-(?=-)", "-{}", line).replace("–", "--")  # Two hyphens would become a dash.


def table(cells: list[list[str]], caption: str, best: Collection[tuple[int, int]]) -> str:
    """A floating table, shrunk if it is wider than the page.

    The first row of `cells` is the head, and the first column has the rows' names. In the cells at
    the places in `best`, given as (row, column), the leading number is bold.
    """

    def cell(row: int, column: int) -> str:
        text = escaped(cells[row][column])
        if (row, column) in best:
            return re.sub(r"^[\d.]+", r"\\textbf{\g<0>}", text)
        return re.sub(r"-(?=\d)", "$-$", text) if row and column else text

    columns = range(len(cells[0]))
    head, *rows = (" & ".join(cell(r, c) for c in columns) + r" \\" for r in range(len(cells)))
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{escaped(caption)}}}"]
    lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    lines += [rf"\begin{{tabular}}{{l{'r' * len(columns[1:])}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*lines, *rows, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])
