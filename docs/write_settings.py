"""Writes settings.md from the settings' declarations."""

from pathlib import Path

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.cli.flags import format_setting
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.policy.networks.network import Network
from tether.runs.evaluate import EvaluationOptions
from tether.training.cluster import Membership
from tether.training.plan import Options

PAGE = Path(__file__).with_name("settings.md")
_OPENING = """# Settings

This page lists every setting. Each name is a keyword in Python, a key in a settings file, and a flag with dashes for
underscores (`--max-kl`). A default of "none" means that Tether chooses the value, or that the feature is off.
The last column has the values that [`tune`](studies.md) tries beside the default.
`python docs/write_settings.py` writes this page from the code.
"""


def page():
    records = {"train": Options, "train, across machines": Membership, "evaluate": EvaluationOptions}
    records |= {record.__name__: record for record in (Network, *ALGORITHMS.values(), *CONSTRAINT_METHODS.values())}
    lines = [_OPENING]
    for title, record in records.items():
        lines += [f"## {title}", "", "| Setting | Default | Meaning | Takes | `tune` tries |", "|---|---|---|---|---|"]
        for field in settings.fields(record).values():
            cells = (
                format_setting(field.default),
                field.setting.help,
                field.allowed,
                ", ".join(map(format_setting, field.setting.tried)),
            )
            lines.append(f"| `{field.name}` | {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
