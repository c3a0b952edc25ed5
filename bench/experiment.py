"""What the experiments share: the split of speakers, results that are kept, and tables."""

import json
from statistics import fmean, stdev


def split_speakers(speakers):
    """By rank alone, and fixed before any tuning: those to tune on, and those to test on."""
    ranked = sorted(set(speakers), key=lambda name: (len(name), name))
    test = ranked[::5]
    return [name for name in ranked[2::7] if name not in test], test


def holding_out(tuning, test):
    """A recipe's overrides: it validates on the first speakers, and never reads the others."""
    return [f"data.excluded_speakers={test}", f"data.validation_speakers={tuning}"]


def kept(path, settings, measure):
    """The figures in `path` if they were made with these settings, or else new ones."""
    if not path.exists() or json.loads(path.read_text())["settings"] != settings:
        print(f"measuring {path.stem}", flush=True)
        (draft := path.with_suffix(".draft")).write_text(
            json.dumps(measure() | {"settings": settings})
        )
        draft.replace(path)
    return json.loads(path.read_text())


def spread(values, decimals):
    """The mean, and the standard deviation if there are several."""
    values = list(values)
    deviation = f" ± {stdev(values):.{decimals}f}" if values[1:] else ""
    return f"{fmean(values):.{decimals}f}{deviation}"


def table(headings, rows):
    """Lines of Markdown."""
    return [*(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows]), ""]
