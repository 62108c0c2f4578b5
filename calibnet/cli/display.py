"""Progress bars and tables in the terminal. Users' text is never read as markup."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import rich.box
import rich.progress
import rich.table
from rich.console import Console
from rich.text import Text

from calibnet.progress import Progress

if TYPE_CHECKING:
    from calibnet.output.tables import Table

_STYLES = {
    **dict.fromkeys(("good", "right", "consistent"), "bold green"),
    "weak": "bold yellow",
    **dict.fromkeys(("failed", "wrong", "inconsistent", "unreadable"), "bold red"),
}
_STYLED_COLUMNS = ("verdict", "status")


def print_text(text: str, to_stderr: bool = False) -> None:
    Console(stderr=to_stderr).print(Text(_escape_control_characters(text)), soft_wrap=True)


def print_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for title in table.header:
        grid.add_column(Text(_escape_control_characters(title)), overflow="fold")
    for row in table.rows:
        styles = [
            _STYLES.get(cell, "") if title in _STYLED_COLUMNS else ""
            for title, cell in zip(table.header, row, strict=False)
        ]
        grid.add_row(*map(Text, map(_escape_control_characters, row), styles, strict=True))
    console = Console()
    print_text(f"\n{table.title}")
    (console if console.is_terminal else Console(width=1000)).print(grid)


@contextmanager
def show_progress_bars() -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = rich.progress.Progress.get_default_columns()[:2]
    with rich.progress.Progress(
        *columns,
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        refresh_per_second=4,
        disable=not console.is_terminal,
    ) as bars:
        tasks: dict[str, rich.progress.TaskID] = {}

        def report(task: str, completed: int, total: int) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(task)
                if not console.is_terminal:
                    print_text(task, to_stderr=True)
            bars.update(tasks[task], completed=completed, total=total)

        yield report


def _escape_control_characters(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
