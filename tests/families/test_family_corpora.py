"""Files to shards and back, for codecs that are not causal."""

import numpy as np
import pytest
import soundfile
import torch
from family_oracles import ORACLES, RATE
from oracle import padded

import fasttok
from fasttok.analysis import report
from fasttok.analysis.options import Options
from fasttok.codecs import codec as codec_module
from fasttok.corpus.restore import decode_to_files
from fasttok.corpus.verify import verify_tokens


def test_a_corpus_is_cut_by_one_rule_whatever_the_batch(
    family, tiny_folder, clips, wave, tmp_path, monkeypatch
):
    monkeypatch.setattr(codec_module, "PIECE_SECONDS", 1)
    monkeypatch.setattr(report, "render", lambda *_: "fasttok_report")
    model, oracle = tiny_folder(family), ORACLES[family](tiny_folder(family))
    alone, together = (
        fasttok.tokenize_dir(clips, batch, out=tmp_path / str(batch), model=model, progress=False)
        for batch in (1, 512)
    )
    assert len(together) == 8
    assert all(np.array_equal(alone[id].codes, together[id].codes) for id in together)

    assert together.info["piece_frames"] * together.info["frame_size"] == RATE
    pieces = [oracle.encode(x[None]) for x in padded(wave, oracle.hop).split(RATE)]
    assert np.array_equal(together["0.wav"].codes, torch.cat(pieces, dim=2)[0])
    expected = torch.cat([oracle.decode(x)[0] for x in pieces])[: len(wave)].clamp(-1, 1)
    file, _ = decode_to_files(together, ["0.wav", "1.wav"], tmp_path / "audio")
    np.testing.assert_allclose(soundfile.read(file)[0], expected, atol=2e-3)

    checked = verify_tokens(together, sample=3)
    assert (checked.encoded, checked.problems) == (3, [])
    report.write_report(together.path, tmp_path / "report.html", Options(steps=1, device="cpu"))
    assert (
        f'"size": {together.info["codebooks"][0]["size"]}' in (tmp_path / "report.json").read_text()
    )


def test_a_stream_is_refused_and_nothing_gives_nothing(family, tiny_folder):
    codec = fasttok.load(tiny_folder(family))
    for start in (codec.encode_stream, codec.decode_stream):
        with pytest.raises(fasttok.FasttokError, match="not causal"):
            start()
    assert codec.describe()["piece_frames"] == 40 * codec.frame_rate
    assert codec.encode(torch.zeros(0)).shape == (codec.codebooks, 0)
    assert codec.decode(torch.zeros(codec.codebooks, 0).long()).shape == (0,)
    assert codec.decode(codec.encode(torch.zeros(999))).isfinite().all()
