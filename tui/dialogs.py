"""Questions to the user. Whatever they show is text, never markup."""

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
from rlctl.tui.widgets.rows import Column, Rows

T = TypeVar("T")


class Dialog(ModalScreen[T]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Close")]

    def close(self, result: T) -> None:
        """A second press that was already on its way would close the screen behind."""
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
        self._question, self._detail = question, detail

    def compose(self) -> ComposeResult:
        with self.frame(self._question, "y yes · n no"):
            yield Static(Text(plain(self._detail)))
            with Horizontal():
                yield Button("No", compact=True)
                yield Button("Yes", "error", id="yes", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.close(event.button.id == "yes")


class Form(Dialog[None]):
    """If `act` fails, the form stays, with the error and what was typed. It returns what to tell the user."""

    def __init__(
        self,
        title: str,
        detail: str | Callable[[], Awaitable[Text]],
        fields: Mapping[str, Sequence[str]],
        act: Callable[..., Awaitable[str]],
    ) -> None:
        """`fields` has each one's label, and what it suggests. One can type while `detail` is fetched."""
        super().__init__()
        self._heading, self._detail, self._fields, self._act = title, detail, fields, act
        self._about = Static(Text(plain(detail) if isinstance(detail, str) else "…"))
        self._outcome, self._busy = Static(id="outcome"), False

    def compose(self) -> ComposeResult:
        with self.frame(self._heading, "enter does it · → completes · esc closes"):
            yield self._about
            for label, suggestions in self._fields.items():
                yield Static(Text(label, "bold"), classes="label")
                yield Input(suggester=SuggestFromList(suggestions), compact=True, select_on_focus=False)
            yield self._outcome

    def on_mount(self) -> None:
        if not isinstance(self._detail, str):
            self.run_worker(self._describe(self._detail))

    async def _describe(self, fetch: Callable[[], Awaitable[Text]]) -> None:
        try:
            self._about.update(await fetch())
        except RlctlError as error:
            self._about.update(Text(plain(str(error)), "red"))

    def on_input_submitted(self) -> None:
        if not self._busy:
            self._busy = True
            self._outcome.update(Text("Checking… It goes on if you close this."))
            self.app.run_worker(self._attempt([field.value for field in self.query(Input)]), name="action")

    async def _attempt(self, values: list[str]) -> None:
        app = self.app
        try:
            told = await self._act(*values)
        except RlctlError as error:
            if self in app.screen_stack:
                self._outcome.update(Text(plain(str(error))[-1500:], "red"))
            else:
                app.notify(plain(str(error)), severity="error", timeout=30, markup=False)
        else:
            app.notify(plain(told), markup=False)
            self.close(None)
        self._busy = False


class _Word(Input):
    """Leaves the space bar to its dialog."""

    def check_consume_key(self, key: str, character: str | None) -> bool:
        return key != "space" and super().check_consume_key(key, character)


class Pick(Dialog[list[str]]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "toggle_one", priority=True),
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
    ]

    def __init__(self, title: str, choices: Sequence[str], picked: Sequence[str]) -> None:
        super().__init__()
        self._heading, self._picked = title, list(picked)
        self._choices = [*picked, *(choice for choice in choices if choice not in picked)]
        self._rows: Rows[str] = Rows(
            [
                Column("", lambda name: Text("■", "green") if name in self._picked else Text("□", "dim"), 1),
                Column("NAME", lambda name: one_line(name, 80)),
            ],
            key=str,
        )
        self._rows.can_focus = False

    def compose(self) -> ComposeResult:
        with self.frame(self._heading, "space picks · enter shows them · esc closes"):
            yield _Word(placeholder="Type to filter", compact=True)
            yield self._rows

    def on_mount(self) -> None:
        self._rows.show(self._choices, empty="There are none yet.")

    def on_input_changed(self, event: Input.Changed) -> None:
        matching = [choice for choice in self._choices if event.value.casefold() in choice.casefold()]
        self._rows.show(matching, empty="None matches.", from_the_top=True)

    def on_input_submitted(self) -> None:
        self.close(self._picked)

    def on_rows_chosen(self) -> None:
        self.action_toggle_one()

    def action_move(self, by: int) -> None:
        self._rows.action_move(by)

    def action_toggle_one(self) -> None:
        if name := self._rows.current:
            self._picked.remove(name) if name in self._picked else self._picked.append(name)
            self._rows.refresh()
