"""An evaluation's tables, for the terminal, Markdown and W&B."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from calibnet.evaluation.ablation import ADJUSTED_METHOD, DEFAULT_METHOD, ESTIMATORS
from calibnet.evaluation.published import PUBLISHED
from calibnet.evaluation.scores import Row, score_trials
from calibnet.evaluation.statistics import MIN_CLUSTER_COUNT, Interval
from calibnet.evaluation.trials import group_trials
from calibnet.output.tables import Table, format_error_cell

if TYPE_CHECKING:
    from calibnet.evaluation.results import Evaluation

_PROTOCOL_TITLES = {"per_frame": "a new start each frame", "per_camera": "one start a camera"}
_MAX_CAMERA_COLUMN_COUNT = 12
"""With more camera names over several recordings, only the pooled column is shown."""


def build_tables(evaluation: Evaluation) -> dict[str, Table]:
    tables = {protocol: _build_method_table(evaluation, protocol) for protocol in evaluation.rows}
    if len(evaluation.recordings) > 1:
        tables["recordings"] = _build_recording_table(evaluation)
    if verdicts := evaluation.verdicts:
        title = f"Verdicts of the default procedure with {evaluation.matcher.format_text()}"
        tables["verdicts"] = Table(title, list(verdicts), [list(map(str, verdicts.values()))])
    if evaluation.baseline:
        tables["comparison"] = _build_comparison_table(evaluation, evaluation.baseline)
    return tables


def _build_method_table(evaluation: Evaluation, protocol: str) -> Table:
    rows, options = evaluation.rows[protocol], evaluation.protocol
    first_row = next(iter(rows.values()))
    names = list(first_row.cameras)
    if len(evaluation.recordings) > 1 and len(names) > _MAX_CAMERA_COLUMN_COUNT:
        names = []
    title = (
        f"{evaluation.matcher.format_text()} on {evaluation.recording}: "
        f"{_format_count(evaluation.frames, 'frame')}, {_format_count(options.trials, 'trial')} "
        f"from ±{options.translation_m:g} m / ±{options.rotation_deg:g}°, "
        f"{_PROTOCOL_TITLES[protocol]} (median cm / °)"
    )
    has_pairs = any(row.between for row in rows.values())
    cells = {m: _format_cells(m, row, names, has_pairs) for m, row in rows.items()}
    lines = {method: [text for _, text in row] for method, row in cells.items()}
    header = [column for column, _ in next(iter(cells.values()))]
    if first_row.et_interval_m:
        title += f". {_describe_intervals(evaluation)}"
    if options.published:
        published = PUBLISHED[options.published]
        title += f". Published, not measured here: {published.source}"
        header += [f"published {camera}" for camera in published.cameras]
        for method, line in lines.items():
            line += published.rows.get(method, [""] * len(published.cameras))
    return Table(title, header, list(lines.values()))


def _format_cells(
    method: str, row: Row, camera_names: Sequence[str], has_pairs: bool
) -> list[tuple[str, str]]:
    """Return each column's title and text."""
    cells = [("method", method), ("estimator", ESTIMATORS[method])]
    scores = [(name, row.cameras.get(name)) for name in camera_names]
    if len(camera_names) != 1:
        scores.append(("all cameras", row.overall))
    cells += [(name, score.format_text() if score else "") for name, score in scores]
    intervals = row.et_interval_m, row.er_interval_deg
    if all(intervals):
        text = f"{_format_interval(intervals[0], 100, 2)} / {_format_interval(intervals[1], 1, 3)}"
        cells.append(("95% interval", text))
    else:
        cells.append(("95% interval", "too few trials"))
    if has_pairs:
        cells.append(("between", row.between.format_text() if row.between else ""))
    failed = f"{row.overall.failed} of {row.overall.count}"
    return [*cells, ("success", f"{row.overall.success_rate:.0%}"), ("failed", failed)]


def _build_recording_table(evaluation: Evaluation) -> Table:
    protocol, groups = list(evaluation.grouped_trials.items())[-1]
    methods = [method for method in (ADJUSTED_METHOD, DEFAULT_METHOD) if method in groups]
    columns = [group_trials(groups[method], lambda trial: trial.recording) for method in methods]
    lines = [
        [name, *(score_trials(column[name]).format_text() for column in columns)]
        for name in evaluation.recordings
    ]
    title = (
        f"{evaluation.matcher.format_text()} on each recording, {_PROTOCOL_TITLES[protocol]} "
        "(median cm / °)"
    )
    return Table(title, ["recording", *(f"{m} ({ESTIMATORS[m]})" for m in methods)], lines)


def _build_comparison_table(evaluation: Evaluation, baseline: Evaluation) -> Table:
    lines = [
        [
            protocol,
            method,
            ESTIMATORS[method],
            format_error_cell(item.et_m.baseline, item.er_deg.baseline),
            format_error_cell(item.et_m.candidate, item.er_deg.candidate),
            item.et_m.format_text(),
            item.er_deg.format_text(),
        ]
        for protocol, comparisons in evaluation.comparisons.items()
        for method, item in comparisons.items()
    ]
    title = (
        f"{evaluation.matcher.format_text()} against the baseline "
        f"{baseline.matcher.format_text()}, from the same starts (median cm / °). "
        f"{_describe_intervals(evaluation)}"
    )
    header = ["protocol", "method", "estimator", "baseline", "matcher", "Et change", "ER change"]
    return Table(title, header, lines)


def _describe_intervals(evaluation: Evaluation) -> str:
    if evaluation.bootstrap_unit == "recordings":
        return "Intervals resample the recordings"
    return (
        "Intervals resample only the starts, and hold for no other scene; "
        f"that takes {MIN_CLUSTER_COUNT} recordings"
    )


def _format_interval(interval: Interval | None, scale: float, digits: int) -> str:
    return " to ".join(f"{scale * bound:.{digits}f}" for bound in interval or ())


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
