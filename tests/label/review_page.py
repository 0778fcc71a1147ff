"""A driver for the review page in Chromium."""

import numpy as np
import pytest

TIMEOUT_MS = 15_000
TRAINING_TIMEOUT_MS = 400_000


def expect(locator):
    assertions = pytest.importorskip("playwright.sync_api", reason="needs the dev extra").expect
    assertions.set_options(timeout=TIMEOUT_MS)
    return assertions(locator)


class ReviewPage:
    """One browser tab. It dismisses every dialog, and records its type."""

    def __init__(self, browser, client):
        self.tab, self.dialogs, self.errors = browser.new_page(), [], []
        origins = (str(client.base_url), "data:")
        self.tab.set_default_timeout(TIMEOUT_MS)
        self.tab.on("dialog", lambda dialog: (self.dialogs.append(dialog.type), dialog.dismiss()))
        self.tab.on("pageerror", lambda error: self.errors.append(error))
        self.tab.on("request", lambda request: request.url.startswith(origins) or self.errors.append(request))
        self.message, self.findings = self.tab.locator("#reading-message"), self.tab.locator("#findings")
        self.states = self.findings.locator(".state")
        self.tab.goto(f"{client.base_url}/review/")

    def get_row(self, study_id):
        return self.tab.locator(f'#studies button[value="{study_id}"]')

    def open_study(self, study_id):
        self.get_row(study_id).click()
        return self.wait_until_idle()

    def reload_page(self):
        self.tab.reload()
        return self.wait_until_idle()

    def wait_until_idle(self):
        expect(self.tab.locator("#submit")).to_be_visible()
        expect(self.tab.locator("#stage")).to_be_visible()
        expect(self.message).not_to_contain_text("…")
        return self

    def press_keys(self, *keys):
        for key in keys:
            self.tab.keyboard.press(key)
        return self.wait_until_idle()

    def submit_label(self):
        expect(self.press_keys("Enter").message).to_have_text("Saved.")

    def show_slice(self, index, position=None):
        self.tab.locator("#slider").fill(str(index))
        expect(self.tab.locator("#position")).to_have_text(position or f"Slice {index + 1}")

    def to_screen(self, row, column):
        canvas = self.tab.locator("#stage canvas")
        box = canvas.bounding_box()
        scale = box["width"] / int(canvas.get_attribute("width"))
        return box["x"] + (column + 0.5) * scale, box["y"] + (row + 0.5) * scale

    def drag_mouse(self, *pixels, button="left"):
        start, *points = (self.to_screen(*pixel) for pixel in pixels)
        self.tab.mouse.move(*start)
        self.tab.mouse.down(button=button)
        for point in points:
            self.tab.mouse.move(*point)
        self.tab.mouse.up(button=button)
        return self.wait_until_idle()

    def run_during_request(self, url_pattern, start_request, keys):
        """Press `keys` while the first matching request is blocked."""
        routes = []
        self.tab.route(url_pattern, lambda route: routes.append(route), times=1)
        start_request()
        while not routes:
            self.tab.wait_for_timeout(20)
        for key in keys:
            self.tab.keyboard.press(key)
        routes[0].continue_()
        return self.wait_until_idle()

    def override_figures(self, url_pattern, **figures):
        """Replace values of the prediction in the matching responses."""

        def modify_response(route):
            content = route.fetch().json()
            content.get("marks", [content])[0]["figures"] |= figures
            route.fulfill(json=content)

        self.tab.route(url_pattern, modify_response)

    def get_contours(self):
        script = "polygons => polygons.map(polygon => polygon.getAttribute('points'))"
        texts = self.tab.locator("#stage polygon").evaluate_all(script)
        return [
            np.array([point.split(",") for point in text.split()], float)[:, ::-1] - 0.5 for text in texts
        ]

    def get_color(self, row, column):
        script = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
        return self.tab.locator("#stage canvas").evaluate(script, [round(column), round(row)])[:3]

    def start_training(self, model, **settings):
        self.tab.click("#open-training")
        card = self.tab.locator(f"form[name={model}]")
        for name, value in settings.items():
            card.locator(f"[name={name}]").fill(str(value))
        card.get_by_role("button", name="Train").click()
        expect(card.locator("progress")).to_be_visible()
        expect(card.locator("progress")).to_be_hidden(timeout=TRAINING_TIMEOUT_MS)
        return card
