"""A progress bar, on a terminal only."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(action: str, rows: int | None, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of rows done. `rows` is the total, if known."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    columns = (*Progress.get_default_columns(), TextColumn("{task.completed:,.0f} rows"))
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(action, total=rows)
    with bar:
        yield lambda done: bar.advance(task, done)
