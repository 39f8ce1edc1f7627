"""How the commands print facts, warnings and errors."""

import json
import re
import sys
from collections.abc import Mapping

from packhorse.messages import printable

_ARGUMENT = re.compile(
    r'(?<![\w"-])(format|columns?|rows|separator|encoding|max_row_bytes|overflow|eos|line_ends'
    r"|delimiter|quote|header|types|missing|decimal|sheet|rate|split|dtype|eos_at"
    r"|extra_rows|blank_lines|unpaired|drawn_on)="
    r'("[^"]*"|False|None|\d+|\[[\d, ]+\]|\{"[^"]*": "\w+"\})?'
)


def print_problem(kind: str, message: object) -> None:
    """Print one line on standard error, with the arguments that it names spelled as flags."""
    text = _ARGUMENT.sub(_flag, str(message)).replace("cache=True", "--cache")
    if "special_tokens=False" in text:  # A chat's option of that name has no flag.
        text = text.replace("special_tokens=True", "--special-tokens")
        text = text.replace("special_tokens=False", "--no-special-tokens")
    print(f"packhorse: {kind}: {printable(text)}", file=sys.stderr)


def _flag(match: re.Match[str]) -> str:
    value = "none" if match[2] in ("False", "None") else match[2]
    if value and value.startswith("{"):
        value = value[1:-1].replace('": "', "=")
    elif value and value.startswith("["):
        value = f'"{value}"'
    return "--" + match[1].replace("_", "-") + (f" {value}" if value else "")


def counts_to_print(counts: Mapping[str, int], with_zeros: bool) -> dict[str, int]:
    """Choose the counts to print. JSON has those that are zero too, so that its keys are stable."""
    counts = {"empty_documents": 0, "null_documents": 0, **counts}
    return {name: number for name, number in counts.items() if number or with_zeros}


def print_facts(facts: Mapping[str, object], as_json: bool) -> None:
    """Print facts as JSON, or one on each line."""
    if as_json:
        print(json.dumps(facts))
        return
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        if isinstance(value, float):
            value = f"{value:.2%}" if name == "padding" else f"{value:,.2f}"
        elif isinstance(value, int):
            value = f"{value:,}"
        print(f"{name.replace('_', ' '):{width}}{printable(value)}")
