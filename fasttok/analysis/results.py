"""What a report holds. The JSON file is this, field for field."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fasttok.analysis.latent_report import LatentReport
from fasttok.analysis.learning import Learning
from fasttok.analysis.options import Options
from fasttok.analysis.survey import Survey

if TYPE_CHECKING:
    from fasttok.analysis.scores import Quality

FORMAT = 1


@dataclass(frozen=True)
class CorpusReport:
    name: str
    model: str | None
    weights: str
    statistics: Survey
    learning: Learning
    latents: LatentReport | None = None


@dataclass(frozen=True)
class Report:
    fasttok_report: int  # the format; it comes first, and marks a file as one to write over
    options: Options
    corpora: list[CorpusReport]
    quality: "Quality | None"
