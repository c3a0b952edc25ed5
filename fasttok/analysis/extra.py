"""The libraries of the `report` extra."""

from fasttok.errors import require_modules

MODULES = (
    "jinja2",
    "jiwer",
    "matplotlib",
    "onnxruntime",
    "opencc",
    "pesq",
    "pystoi",
    "regex",
    "sklearn",
    "transformers",
    "zhon",
)


def require_extra() -> None:
    require_modules("the report", "report", MODULES)
