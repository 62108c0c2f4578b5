"""JSON for results that may hold the infinite error of a failure."""

import json


def format_strict_json(document: object) -> str:
    """Write null for infinities and NaN, which JSON lacks."""
    finite_document = json.loads(json.dumps(document), parse_constant=lambda _: None)
    return json.dumps(finite_document, indent=2) + "\n"
