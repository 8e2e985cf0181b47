"""A report as one HTML file that runs no script and fetches nothing."""

import base64
from importlib.resources import files

import jinja2

from batchage.reports.model import Figure, Report, Table
from batchage.terminal import printable


def report_as_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(str(value)),
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.tests["table"] = lambda part: isinstance(part, Table)
    environment.tests["figure"] = lambda part: isinstance(part, Figure)
    template = (files("batchage.reports") / "page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(report=report)
