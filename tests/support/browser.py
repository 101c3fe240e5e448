"""Headless Chromium, as found on PATH."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.chrome.service import Service

from support.gate import until

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
]
# Each text against the nearest background behind it. A canvas turns any way of writing a colour into bytes.
_CONTRAST = """
const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
const bytes = (colour) => {
  canvas.clearRect(0, 0, 1, 1);
  canvas.fillStyle = colour;
  canvas.fillRect(0, 0, 1, 1);
  return [...canvas.getImageData(0, 0, 1, 1).data];
};
const luminance = (colour) => {
  const [r, g, b] = colour.map((byte) => (byte <= 10 ? byte / 3294.6 : ((byte / 255 + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b;
};
const paperOf = (node) => {
  const colour = bytes(getComputedStyle(node).backgroundColor);
  return colour[3] ? luminance(colour) : paperOf(node.parentElement);
};
const contrastOf = (node) => {
  const ink = luminance(bytes(getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"]));
  return (Math.max(ink, paperOf(node)) + 0.05) / (Math.min(ink, paperOf(node)) + 0.05);
};
const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
const isShown = (node) => node.getClientRects().length > 0;
const written = [...document.querySelectorAll("body *")].filter(hasText).filter(isShown);
const faint = written.filter((node) => contrastOf(node) < 4.5).map((node) => `${contrastOf(node)}: ${node.outerHTML}`);
return [paperOf(document.body), written.length, faint];
"""
_CUT_OFF = """
const isCutOff = (node) => {
  const own = node.getBoundingClientRect();
  const frame = (node.closest(".scrolls") ?? document.documentElement).getBoundingClientRect();
  return own.left < frame.left || own.right > frame.right;
};
const shown = [...document.querySelectorAll(arguments[0])].filter((node) => node.checkVisibility());
return shown.filter(isCutOff).map((node) => node.outerHTML);
"""


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1280, scheme="light"):
        self.driver.get("about:blank")
        self.complaints()
        self.look(width, scheme)
        self.driver.get(url)

    def hasten_timers(self, factor):
        """In each page that is opened from now on."""
        source = f"{{ const real = setTimeout; window.setTimeout = (call, ms) => real(call, ms / {factor}); }}"
        self.driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": source})

    def look(self, width, scheme, height=900):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((n) => n.textContent)", selector)

    def seen(self, selector):
        """The text of each match that is rendered, with white space as a reader takes it in."""
        script = "return [...document.querySelectorAll(arguments[0])].filter((n) => n.checkVisibility())"
        return [" ".join(text.split()) for text in self.run(f"{script}.map((n) => n.innerText)", selector)]

    def wait_to_see(self, selector, words):
        return until(lambda: next((t for t in self.seen(selector) if words in t), None), f"{words!r} in {selector}")

    def cut_off(self, selector):
        """The rendered matches that only scrolling sideways would bring into view."""
        return self.run(_CUT_OFF, selector)

    def click(self, selector):
        self.driver.find_element("css selector", selector).click()

    def submit(self, selector, text):
        """Enters the text in one piece, as a paste does, and presses Enter."""
        field = self.driver.find_element("css selector", selector)
        field.click()
        self.driver.execute_cdp_cmd("Input.insertText", {"text": text})
        field.send_keys("\n")

    def wait_for(self, selector, words):
        return until(lambda: next((t for t in self.texts(selector) if words in t), None), f"{words!r} in {selector}")

    def complaints(self):
        """Script errors, failed loads and breaches of the content policy since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]

    def check_readable(self):
        """In both schemes, on a desk and on a phone: WCAG's contrast for text, and no sideways scroll."""
        for width, scheme in ((1280, "light"), (360, "dark")):
            self.look(width, scheme)
            paper, written, faint = self.run(_CONTRAST)
            assert (paper > 0.5) == (scheme == "light")
            assert written
            assert not faint, f"too faint in {scheme}: {faint}"
            assert self.run("return document.documentElement.scrollWidth") <= width


@contextmanager
def chromium(profile):
    program, driver_program = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver_program):
        pytest.skip("needs chromium and chromedriver on PATH (Debian: chromium, chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium does not start as root with its sandbox on
    for flag in (*_FLAGS, *as_root, f"--user-data-dir={profile}"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, Service(driver_program)) as driver:
        yield Browser(driver)
