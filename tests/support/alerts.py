# SPDX-License-Identifier: GPL-2.0-or-later
"""The alert rules that are shipped, and the series that they ask for."""

import re

from prometheus_client.parser import text_string_to_metric_families

from lab.host import REPOSITORY

RULES = REPOSITORY / "packaging/prometheus/alerts.yml"


def named_series(rules):
    """Each metric, and each value that a rule compares one of its labels with."""
    for name, label, values in re.findall(r'\b(specvm_\w+)(?:\{(\w+)[=!~]+"([^"]*)"\})?', rules):
        yield (name,)
        yield from ((name, label, value) for value in values.split("|") if label)


def exported_series(text):
    for family in text_string_to_metric_families(text):
        for point in family.samples:
            yield (point.name,)
            yield from ((point.name, *pair) for pair in point.labels.items())
