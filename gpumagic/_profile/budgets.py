"""Decides whether a budget was kept. It passes only where an exact peak or an upper bound proves that."""

import warnings
from collections.abc import Iterable

from gpumagic._core.units import format_size
from gpumagic._records.report import BudgetCheck, GpuReport

NOT_MEASURED = "gpumagic could not measure the code"


def why_not_within(gpu: GpuReport, most_bytes: int) -> str:
    """Says why a peak that was not seen above a size may have been, or nothing if it is proven not to."""
    if gpu.peak_bound_bytes is None:
        return f"the peak on {gpu.gpu.label} could only be sampled, and a brief one may have been missed"
    if gpu.peak_bound_bytes > most_bytes:
        seen = format_size(gpu.peak_live_bytes)
        most = format_size(gpu.peak_bound_bytes)
        return f"the peak on {gpu.gpu.label} is only known to lie between {seen} and {most}"
    return ""


def check_budget(
    budget_bytes: int, gpus: Iterable[GpuReport], unchecked_reason: str, children_bytes: int = 0
) -> BudgetCheck:
    """Decides whether the peaks kept to a budget.

    `unchecked_reason` says why these reports may not cover all the work, if there is such a reason.
    """
    gpus = list(gpus)
    is_exact = not unchecked_reason and all(gpu.peak_live_method == "exact" for gpu in gpus)
    # Over the budget at any moment that was seen is over the budget.
    if children_bytes > budget_bytes or any(gpu.peak_live_bytes > budget_bytes for gpu in gpus):
        return BudgetCheck(budget_bytes, exceeded=True, exact=is_exact)
    reasons = [unchecked_reason, *(why_not_within(gpu, budget_bytes) for gpu in gpus)]
    reason = next(filter(None, reasons), "")
    return BudgetCheck(budget_bytes, False, is_exact and not reason, checked=not reason, unchecked_reason=reason)


def children_over_budget(size: int, budget_bytes: int) -> str:
    return (
        f"child processes held {format_size(size)} of GPU memory with their CUDA contexts, "
        f"{format_size(size - budget_bytes)} above the budget of {format_size(budget_bytes)}"
    )


def unchecked_text(budget_bytes: int | None, check: BudgetCheck | None) -> str:
    """Says that a budget was not checked, or nothing. `check` is None where the measurement itself failed."""
    if budget_bytes is None or (check and check.checked):
        return ""
    reason = check.unchecked_reason if check else NOT_MEASURED
    return f"The GPU budget of {format_size(budget_bytes)} was not checked: {reason}".replace("`", "")


def warn_if_unchecked(budget_bytes: int | None, check: BudgetCheck | None, filename: str, line: int) -> None:
    """Warns where no report is shown, since a test that relies on a budget must not pass in silence."""
    text = unchecked_text(budget_bytes, check)
    if text:
        warnings.warn_explicit(text, RuntimeWarning, filename, line)
