"""Reports, built from run folders alone. Nothing here imports torch, Flower or Ray."""

from scope_flwr.report.figures.style import save_figure
from scope_flwr.report.run import read_run
from scope_flwr.report.study import read_study
from scope_flwr.report.write import write_report

__all__ = ["read_run", "read_study", "save_figure", "write_report"]
