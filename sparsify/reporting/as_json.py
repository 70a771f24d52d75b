"""The report as JSON: `Report.to_dict`, written out."""

import json

from sparsify.reporting.data import Report


def render(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=2) + "\n"
