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
_CONTRAST = """
const luminance = (colour) => {
  const [r, g, b] = colour.match(/[\\d.]+/g).map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b;
};
const paper = luminance(getComputedStyle(document.body).backgroundColor);
const written = [...document.querySelectorAll("body *")].filter((node) => node.innerText && !node.children.length);
const inks = written.map((node) => luminance(getComputedStyle(node).color));
return [paper, Math.min(...inks.map((ink) => (Math.max(ink, paper) + 0.05) / (Math.min(ink, paper) + 0.05)))];
"""


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1280, scheme="light"):
        self.driver.get("about:blank")
        self.complaints()
        self.look(width, scheme)
        self.driver.get(url)

    def look(self, width, scheme, height=900):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((n) => n.textContent)", selector)

    def wait_for(self, selector, words):
        return until(lambda: next((t for t in self.texts(selector) if words in t), None), f"{words!r} in {selector}")

    def complaints(self):
        """Script errors, failed loads and breaches of the content policy since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]

    def check_readable(self):
        """In both schemes, on a desk and on a phone: WCAG's contrast for text, and no sideways scroll."""
        for width, scheme in ((1280, "light"), (360, "dark")):
            self.look(width, scheme)
            paper, least_contrast = self.run(_CONTRAST)
            assert (paper > 0.5) == (scheme == "light")
            assert least_contrast >= 4.5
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
