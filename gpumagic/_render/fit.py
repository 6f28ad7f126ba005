"""The view of what --fit found."""

from collections.abc import Iterator
from itertools import compress, pairwise
from operator import attrgetter

from gpumagic._core.units import format_size
from gpumagic._records.fit import Fit, Trial, Verdict
from gpumagic._render.ledger import no_gpu_section
from gpumagic._render.out_of_memory import note_sections
from gpumagic._render.view import Grid, Section, view


def _limit(fit: Fit) -> str:
    if fit.limit_bytes is None:
        return "on the GPU"
    size = format_size(fit.limit_bytes)
    return f"in the budget of {size}" if fit.is_budget else f"in the {size} that this process can have"


def _peak(trial: Trial) -> str:
    if trial.peak_bytes is None or trial.ran_out:
        return ""
    return ("" if trial.is_exact else "at least ") + format_size(trial.peak_bytes)


def _is_proven(fit: Fit, trial: Trial) -> bool:
    """Says whether a trial that fits is known to. A real limit shows by an error, but a budget only by the peak."""
    if not fit.is_budget or trial.is_exact:
        return True
    return trial.peak_bound_bytes is not None and trial.peak_bound_bytes <= (fit.limit_bytes or 0)


def _has_children_over_budget(fit: Fit, trial: Trial) -> bool:
    return fit.is_budget and trial.children_peak_bytes > (fit.limit_bytes or 0)


def _why_not(fit: Fit, trial: Trial) -> str:
    if _has_children_over_budget(fit, trial):
        return f"has {format_size(trial.children_peak_bytes)} in child processes"
    if _peak(trial):
        return f"needs {_peak(trial)}"
    return "fails" if trial.error else "runs out of memory"


def _outcome(fit: Fit, trial: Trial) -> str:
    if trial.fits:
        return "fits" if _is_proven(fit, trial) else "not checked"
    if trial.ran_out:
        return "out of memory" if trial.seconds is None else "out of memory, which the cell caught"
    if trial.error:
        # Backticks would make part of it a command.
        return trial.error.replace("`", "'")
    if _has_children_over_budget(fit, trial):
        return f"child processes held {format_size(trial.children_peak_bytes)}"
    return "above the budget" if fit.is_budget else "too close to the limit"


def _value_that_fits(fit: Fit, best: Trial) -> Section:
    if not _is_proven(fit, best):
        facts = ["not checked, since its peak could only be sampled"]
        proven = [trial.value for trial in fit.trials if trial.fits and _is_proven(fit, trial)]
        if proven:
            facts.append(f"{max(proven):,} is known to fit")
        return Section(f"{fit.name} = {best.value:,} may fit {_limit(fit)}", facts)
    facts = [f"its peak was {_peak(best)}"]
    if fit.margin_bytes:
        facts.append(f"with a margin of {format_size(fit.margin_bytes)}")
    larger = [trial for trial in fit.trials if trial.value > best.value]
    if fit.verdict is Verdict.AT_LEAST:
        facts.append("a larger value may fit too")
    elif larger and min(larger, key=attrgetter("value")).error:
        facts.append("it is an error, and not the memory, that stops a larger value")
    return Section(f"{fit.name} = {best.value:,} fits {_limit(fit)}", facts)


def _answer(fit: Fit) -> Section:
    if fit.verdict is Verdict.INDEPENDENT:
        return Section(
            f"The peak does not depend on {fit.name}",
            [f"it was {format_size(fit.needed_bytes)} up to {fit.name} = {fit.value:,}"],
            notes=[
                "If an earlier cell builds the batch, the DataLoader or the Trainer from it, build that in this cell.",
                "Work in a child process is not seen.",
            ],
        )
    if fit.verdict is Verdict.IN_A_CHILD:
        return Section(
            f"No value of {fit.name} was found",
            ["the GPU work is in a child process, where `--fit` can neither measure nor limit it"],
            notes=["Import the script's code, and call it in this cell."],
        )
    if fit.verdict is Verdict.FALLS:
        return Section(
            f"The peak falls as {fit.name} rises", ["`--fit` needs a variable that raises it, such as a size"]
        )
    if fit.verdict is Verdict.PILES_UP:
        return Section(
            "Each run adds to what the last one kept",
            [f"so what a value of {fit.name} needs in the long run is unknown"],
            notes=["If the cell appends to a list or keeps older results, let it drop them first, and try again."],
        )
    if fit.verdict is Verdict.NOTHING_FITS:
        smallest = min(fit.trials, key=attrgetter("value"))
        fact = f"{fit.name} = {smallest.value:,} {_why_not(fit, smallest)}"
        return Section(f"No value of {fit.name} fits {_limit(fit)}", [fact])
    for trial in fit.trials:
        if trial.value == fit.value:
            return _value_that_fits(fit, trial)
    return Section(f"No value of {fit.name} was found", ["too few trials were completed"])


def _doubts(fit: Fit) -> Iterator[str]:
    exact = sorted((trial.value, trial.peak_bytes or 0) for trial in fit.trials if trial.fits and trial.is_exact)
    if any(lower > upper * 1.1 for (_, lower), (_, upper) in pairwise(exact)):
        yield f"A larger {fit.name} once needed less. If the cell's input varies, try it with the largest input."
    capped = [value for value, peak in exact if peak == fit.needed_bytes]
    if fit.verdict is Verdict.AT_LEAST and 1 < len(capped) < len(exact) and not fit.unfinished_value:
        yield f"The peak did not grow beyond {fit.name} = {capped[0]:,}, so the cell may be capping it."
    if any(trial.error and not trial.is_out_of_range for trial in fit.trials):
        yield "If the cell takes only some values, say which with `--min`, `--max` and `--step`."


def _notes(fit: Fit) -> Iterator[str]:
    if any(trial.was_cut_short for trial in fit.trials):
        yield (
            "Each trial ended after three optimiser steps, and its peak leaves out the first. "
            "What comes later, such as an evaluation, has not run."
        )
    elif any(trial.seconds is not None for trial in fit.trials):
        yield "Each trial ran the cell three times, and its peak leaves out the first."
    factors = zip(fit.formula, ("", f" × {fit.name}", f" × {fit.name}²"), strict=False)
    terms = [format_size(round(factor)) + power for factor, power in factors if factor >= 1]
    if terms:
        yield f"Estimated from the trials, the peak is about {' + '.join(terms)}."
    if fit.verdict in (Verdict.FOUND, Verdict.AT_LEAST):
        yield from _doubts(fit)
    by_children = max((trial.children_peak_bytes for trial in fit.trials), default=0)
    if by_children:
        yield f"Child processes held up to {format_size(by_children)} meanwhile, which is not in these peaks."
    if fit.unfinished_value:
        yield f"The trial with {fit.name} = {fit.unfinished_value:,} did not finish."
    yield from fit.notes


def _row(fit: Fit, trial: Trial) -> tuple[str, ...]:
    seconds = rate = ""
    if trial.seconds and not trial.ran_out:
        seconds = f"{trial.seconds:,.3f}"
        per_second = trial.value / trial.seconds
        rate = f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
    if fit.verdict is Verdict.INDEPENDENT:
        # The value may have had no effect at all.
        rate = ""
    return f"{trial.value:,}", _peak(trial), seconds, rate, _outcome(fit, trial)


def _grid(fit: Fit) -> Grid | None:
    if not fit.trials:
        return None
    unit = "step" if any(trial.was_cut_short for trial in fit.trials) else "run"
    rows = [_row(fit, trial) for trial in sorted(fit.trials, key=attrgetter("value"))]
    grid = Grid(("value", "peak", f"seconds a {unit}", "value / second", ""), ">>>><", rows)
    return _without_empty_columns(grid)


def _without_empty_columns(grid: Grid) -> Grid:
    is_used = list(map(any, zip(*grid.rows, strict=True)))
    rows = [tuple(compress(row, is_used)) for row in grid.rows]
    return Grid(tuple(compress(grid.headings, is_used)), "".join(compress(grid.styles, is_used)), rows)


@view.register
def _(fit: Fit) -> list[Section]:
    if fit.verdict is Verdict.NO_GPU:
        return [no_gpu_section(fit.no_gpu_reason), Section(notes=list(_notes(fit)))]
    sections = [_answer(fit), Section(grid=_grid(fit), notes=list(_notes(fit)))]
    if fit.diagnosis:
        smallest = min(trial.value for trial in fit.trials if trial.ran_out and trial.seconds is None)
        sections += note_sections(fit.diagnosis, condition=f" with {fit.name} = {smallest:,}")
    return sections
