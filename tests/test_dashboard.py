"""The dashboard, in a real browser."""

import json

from tests.admin_client import run_admin_server
from tests.browser import chromium, needs_browser
from tests.server_process import eventually

MARKUP = '<img src=x onerror="document.title=1"></td></script>'
CONFIG = f"""
tenants.{json.dumps(MARKUP)} = {{ keys = ["odd-secret"], weight = 3 }}
tenants.plain = {{ keys = ["plain-secret"] }}
"""
TABLE = "return [...document.getElementById(arguments[0]).rows].map(r => [...r.cells].map(c => c.textContent))"  # noqa: E501
COLORS = """
    const canvas = document.getElementById("timeline"), found = new Set();
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    for (let at = 0; at < data.length; at += 4)
        found.add(`rgb(${data.slice(at, at + 3).join(", ")})`);
    const dots = [...document.querySelectorAll("#legend .dot")];
    return dots.map(dot => found.has(dot.style.background));
"""


@needs_browser
def test_the_dashboard_shows_live_figures_and_escapes_names(tmp_path):
    def table(name):
        return browser.execute_script(TABLE, name)

    def status():
        return browser.find_element("id", "status").text

    def draws_both_tenants():
        """The timeline shows only the last few seconds, so each try sends new requests."""
        for tenant in ("odd", "plain"):
            server.post(tenant, ["slow"] * 10)
        return browser.execute_script(COLORS) == [True, True]

    with chromium() as browser:
        with run_admin_server(tmp_path, CONFIG) as server:
            browser.get(server.url.replace("//", "//:admin-secret@") + "/dashboard")
            eventually(lambda: status() == "● healthy")
            assert table("flows") == []
            for tenant in ("odd", "odd", "plain"):
                server.post(tenant, ["slow"] * 10)
            assert server.post("plain", "").status_code == 400
            counts = [[MARKUP, "2", "0"], ["plain", "2", "1"]]
            eventually(lambda: [[row[1], *row[-2:]] for row in table("flows")] == counts)
            eventually(draws_both_tenants)
            assert [(row[0], row[3]) for row in table("shares")] == [
                (MARKUP, "75%"),
                ("plain", "25%"),
            ]
            assert table("models")[0][0] == "faulty"
            assert (browser.title, browser.find_elements("tag name", "img")) == ("Headway", [])
            fetched = browser.execute_script(
                "return performance.getEntriesByType('resource').map(e => e.name)"
            )
            assert set(fetched) == {f"{server.url}/dashboard/state"}
            assert [line for line in browser.get_log("browser") if line["level"] == "SEVERE"] == []
        eventually(lambda: status() == "● no answer from the server")
