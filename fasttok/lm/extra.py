"""The libraries of the `lm` extra. Exporting audio alone needs none of them."""

from fasttok.errors import require_modules


def require_extra(feature: str) -> None:
    require_modules(feature, "lm", ("rapidfuzz", "transformers"))
