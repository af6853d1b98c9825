"""Reports, built from run folders alone. Nothing here imports torch, Flower or Ray."""

import sys
from pathlib import Path
from types import ModuleType

from scope_flwr.files import PathLike
from scope_flwr.report.figures.style import save_figure
from scope_flwr.report.run import read_run
from scope_flwr.report.study import read_study
from scope_flwr.report.write import write_report

__all__ = ["read_run", "read_study", "save_figure", "write_report"]


def report(folder: PathLike, output: PathLike | None = None) -> Path:
    """Write the HTML report of a run or a study, and its figures. Return the HTML file's path."""
    return write_report(folder, output)[0]


class _Callable(ModuleType):
    """Lets users both call `scope_flwr.report(run)` and import from `scope_flwr.report`.

    Python binds that name to this package whenever one of its modules is imported, so a function
    of the same name would be replaced. Instead the package itself can be called.
    """

    __call__ = staticmethod(report)


sys.modules[__name__].__class__ = _Callable
