"""Modal dialogs. They show all text literally, never as markup."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import ClassVar, TypeVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widgets import Button, Input, Static

from rlctl.errors import RlctlError
from rlctl.text.display import one_line, plain
from rlctl.tui.choices import toggle
from rlctl.tui.widgets.table import Column, Table

T = TypeVar("T")


class Dialog(ModalScreen[T]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Close")]

    def close(self, result: T) -> None:
        """Dismiss the dialog only once, or a second queued key press would close the screen behind it."""
        if self.is_active:
            self.dismiss(result)

    def frame(self, title: str, keys: str) -> Vertical:
        frame = Vertical(classes="dialog")
        frame.border_title, frame.border_subtitle = Text(plain(title)), Text(keys)
        return frame


class Confirm(Dialog[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "dismiss(True)"), Binding("n", "dismiss(False)")]

    def __init__(self, question: str, detail: str) -> None:
        super().__init__()
        self._question = question
        self._detail = detail

    def compose(self) -> ComposeResult:
        with self.frame(self._question, "y yes · n no"):
            yield Static(Text(plain(self._detail)))
            with Horizontal():
                yield Button("No", compact=True)
                yield Button("Yes", "error", id="yes", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.close(event.button.id == "yes")


class Form(Dialog[None]):
    """A form that passes its values to `act`, and shows the returned text as a notification.

    If `act` fails, the form stays open with the error and the typed values. `fields` maps each label to
    its suggestions. The user can type while `detail` is being fetched.
    """

    def __init__(
        self,
        title: str,
        detail: str | Callable[[], Awaitable[Text]],
        fields: Mapping[str, Sequence[str]],
        act: Callable[..., Awaitable[str]],
    ) -> None:
        super().__init__()
        self._heading = title
        self._detail = detail
        self._fields = fields
        self._act = act
        self._description = Static(Text(plain(detail) if isinstance(detail, str) else "…"))
        self._outcome = Static(id="outcome")
        self._busy = False

    def compose(self) -> ComposeResult:
        with self.frame(self._heading, "enter confirms · → completes · esc closes"):
            yield self._description
            for label, suggestions in self._fields.items():
                yield Static(Text(label, "bold"), classes="label")
                yield Input(suggester=SuggestFromList(suggestions), compact=True, select_on_focus=False)
            yield self._outcome

    def on_mount(self) -> None:
        if not isinstance(self._detail, str):
            self.run_worker(self._describe(self._detail))

    async def _describe(self, fetch: Callable[[], Awaitable[Text]]) -> None:
        try:
            self._description.update(await fetch())
        except RlctlError as error:
            self._description.update(Text(plain(str(error)), "red"))

    def on_input_submitted(self) -> None:
        if not self._busy:
            self._busy = True
            self._outcome.update(Text("Checking… This continues if you close the form."))
            self.app.run_worker(self._submit([field.value for field in self.query(Input)]), name="action")

    async def _submit(self, values: list[str]) -> None:
        app = self.app
        try:
            message = await self._act(*values)
        except RlctlError as error:
            if self in app.screen_stack:
                self._outcome.update(Text(plain(str(error))[-1500:], "red"))
            else:
                app.notify(plain(str(error)), severity="error", timeout=30, markup=False)
        else:
            app.notify(plain(message), markup=False)
            self.close(None)
        self._busy = False


class _FilterInput(Input):
    """An input that leaves the space bar to its dialog."""

    def check_consume_key(self, key: str, character: str | None) -> bool:
        return key != "space" and super().check_consume_key(key, character)


class MultiSelect(Dialog[list[str]]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "toggle_row", priority=True),
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
    ]

    def __init__(self, title: str, choices: Sequence[str], selected: Sequence[str]) -> None:
        super().__init__()
        self._heading = title
        self._selected = list(selected)
        self._choices = [*selected, *(choice for choice in choices if choice not in selected)]
        columns: list[Column[str]] = [
            Column("", self._checkbox, 1),
            Column("NAME", lambda x: one_line(x, 80)),
        ]
        self._table: Table[str] = Table(columns, key=str)
        self._table.can_focus = False

    def _checkbox(self, name: str) -> Text:
        return Text("■", "green") if name in self._selected else Text("□", "dim")

    def compose(self) -> ComposeResult:
        with self.frame(self._heading, "space selects · enter shows them · esc closes"):
            yield _FilterInput(placeholder="Type to filter", compact=True)
            yield self._table

    def on_mount(self) -> None:
        self._table.show(self._choices, empty="There are none yet.")

    def on_input_changed(self, event: Input.Changed) -> None:
        matching = [choice for choice in self._choices if event.value.casefold() in choice.casefold()]
        self._table.show(matching, empty="Nothing matches.", reset=True)

    def on_input_submitted(self) -> None:
        self.close(self._selected)

    def on_table_row_selected(self) -> None:
        self.action_toggle_row()

    def action_move(self, by: int) -> None:
        self._table.action_move(by)

    def action_toggle_row(self) -> None:
        if name := self._table.current:
            toggle(self._selected, name)
            self._table.refresh()
