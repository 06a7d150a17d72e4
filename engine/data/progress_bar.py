"""A progress bar for reading rows, if the user is at a terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from rlctl.engine.data.readers.rows import DataSource
from rlctl.system.terminal import terminal


@contextmanager
def reading(label: str, sources: Sequence[DataSource]) -> Iterator[Callable[[int, int], None]]:
    """Yield a function to call with the index of the source that is being read, and the rows read so far."""
    screen = terminal()
    if not sources or not screen.isatty():
        yield lambda index, rows: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    sizes = [source.path.stat().st_size if source.path else 1 for source in sources]
    offsets = [0, *accumulate(sizes)]
    title, counter = TextColumn(f"checking {label}"), TextColumn("{task.fields[rows]:,} rows")
    columns = (title, BarColumn(), TaskProgressColumn(), counter, TimeRemainingColumn())
    bar = Progress(
        *columns, console=Console(file=screen), transient=True, redirect_stdout=False, redirect_stderr=False
    )
    with bar:
        task = bar.add_task(label, total=offsets[-1], rows=0)

        def advance(index: int, rows: int) -> None:
            bar.update(
                task, completed=offsets[index] + sizes[index] * sources[index].fraction_read, rows=rows
            )

        yield advance
