"""`fasttok info`."""

from fasttok.cli.common import say


def info() -> None:
    """Name the back ends that are present, and say why any is missing."""
    from fasttok.codecs.waveform import RESAMPLER
    from fasttok.corpus.ffmpeg import DECODER
    from fasttok.engine.backends import report

    for name, state in {**report(), "audio": f"{DECODER}, {RESAMPLER}"}.items():
        say(f"{name:<12} {state}")
