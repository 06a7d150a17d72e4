"""Drives the terminal UI in tests, and reads its screen as text."""

import asyncio
import contextlib

from rlctl.tui.app import Dashboard


def text_of(app):
    return "\n".join(strip.text.rstrip() for strip in app.screen._compositor.render_strips())


class Ui:
    def __init__(self, pilot):
        self.app, self.pilot, self.press = pilot.app, pilot, pilot.press

    @property
    def text(self):
        return text_of(self.app)

    async def until(self, condition, what="", seconds=120):
        for _ in range(seconds * 20):
            if condition():
                return
            await asyncio.sleep(0.05)
        raise AssertionError(f"{what} did not come about:\n{self.text}")

    async def sees(self, *texts, no=(), seconds=30):
        def shown():
            now = self.text
            return all(text in now for text in texts) and not any(text in now for text in no)

        await self.until(shown, f"{texts} without {no}", seconds)

    async def notified(self, text, seconds=120):
        """Wait for a notification that contains the text."""
        await self.until(
            lambda: any(text in toast.message for toast in self.app._notifications), text, seconds
        )
        self.app.clear_notifications()

    async def type(self, text, then="enter"):
        await self.press(*text, *filter(None, [then]))

    def burst(self, *keys):
        """Press keys without waiting in between, as they arrive over a slow connection."""
        for key in keys:
            self.app.simulate_key(key)

    def place_of(self, text):
        y, line = next((y, line) for y, line in enumerate(self.text.split("\n")) if text in line)
        return line.index(text), y

    def style_at(self, text):
        return self.app.screen.get_style_at(*self.place_of(text))


@contextlib.asynccontextmanager
async def opened(where, run=None, size=(120, 40), **options):
    async with Dashboard(where, run, **options).run_test(size=size) as pilot:
        yield Ui(pilot)
