import json
import pickle
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from corpus.helpers import codes_of, rows_of, shard_names
from torch.utils.data import DataLoader

import fasttok
from fasttok import FasttokError, load_audio
from fasttok.corpus.dataset import TokenDataset
from fasttok.corpus.output import index, shards
from fasttok.corpus.output.folder import Folder
from fasttok.corpus.output.session import writing
from fasttok.corpus.share import Share
from fasttok.corpus.waveforms import read_waveforms, source_waveforms
from fasttok.corpus.work import Result, Row


@pytest.fixture(scope="module")
def out(many_clips, tiny_codec, tmp_path_factory):
    """In many row groups."""
    out = tmp_path_factory.mktemp("tokens")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "GROUP_BYTES", 5_000)
        fasttok.tokenize_dir(many_clips[0], 8, out=out, model=tiny_codec, progress=False)
    return out


def test_lookups_use_the_index_on_disk(out, many_clips, monkeypatch):
    monkeypatch.setattr(index, "read_columns", None)
    corpus = pickle.loads(pickle.dumps(fasttok.open_tokens(out)))
    assert len(list(corpus.groups())) > 10
    assert len(corpus) == 400
    for id, row in many_clips[1].items():
        assert corpus[id].codes.tolist() == row["codes"]
    assert "nothing" not in corpus
    assert 3 not in corpus


def test_the_shards_alone_are_enough(out, tmp_path):
    for name in shard_names(out):
        shutil.copy(out / name, tmp_path)
    assert codes_of(fasttok.open_tokens(tmp_path)) == codes_of(fasttok.open_tokens(out))


def test_what_is_not_tokens_or_is_too_new_is_refused(out, tmp_path):
    with pytest.raises(FasttokError, match="holds no tokens"):
        fasttok.open_tokens(tmp_path)
    with pytest.raises(FasttokError, match="does not exist"):
        fasttok.open_tokens(tmp_path / "none")
    (tmp_path / "__fasttok__").mkdir()
    (tmp_path / "__fasttok__" / "record.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(FasttokError, match="is in format 3; update fasttok"):
        fasttok.open_tokens(tmp_path)


def test_an_output_in_format_1_opens():
    """format_1 is never made again: every release must read it."""
    corpus = fasttok.open_tokens(Path(__file__).with_name("format_1"))
    record = corpus["greeting"]
    assert (record.text, record.speaker, record.extra) == ("你好", "s1", {"lang": "zh"})
    assert (record.recording, record.offset, record.channel) == ("a.wav", 0.25, 1)
    assert (record.num_samples, record.source_rate) == (3_600, 8_000)
    assert record.codes.tolist() == [[61, 31], [38, 33]]
    assert corpus.errors == {"gone": "no such file: gone.wav"}


def ids(dataset):
    return [record.id for record in dataset]


def test_ranks_get_equal_and_distinct_parts(out):
    parts = [ids(TokenDataset(out, share=(rank, 3), buffer=20)) for rank in range(3)]
    assert [len(part) for part in parts] == [133] * 3
    assert len(set(chain(*parts))) == 399


def test_the_order_is_mixed_and_follows_the_seed_and_the_epoch(out):
    stored, dataset = list(fasttok.open_tokens(out)), TokenDataset(out, buffer=50)
    assert ids(TokenDataset(out, shuffle=False)) == stored
    first = ids(dataset)
    assert first == ids(dataset) != ids(TokenDataset(out, buffer=50, seed=1))
    assert np.median(np.abs(np.diff([stored.index(id) for id in first]))) > 30
    dataset.set_epoch(1)
    assert ids(dataset) != first
    assert sorted(ids(dataset)) == sorted(stored)


def test_loader_workers_divide_a_ranks_part_and_see_new_epochs(out, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = TokenDataset(out)
    loader = DataLoader(dataset, 16, num_workers=2, collate_fn=ids, persistent_workers=True)
    epochs = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        epochs.append(sorted(chain(*loader)))
        assert epochs[-1] == sorted(ids(dataset))
    assert len(epochs[0]) == 200
    assert epochs[0] != epochs[1]


def test_waveforms_of_a_source_and_of_records(out, many_clips, tmp_path):
    corpus = fasttok.open_tokens(out)
    waves = source_waveforms(corpus, [corpus["0/7.wav"], corpus["5/251.wav"]])
    assert set(waves) == {"0/7.wav", "5/251.wav"}
    np.testing.assert_array_equal(waves["0/7.wav"], load_audio(many_clips[0] / "0/7.wav", 24_000))
    (tmp_path / "m.csv").write_text(f"path,text\n{many_clips[0]}/0/7.wav,hi\ngone.wav,no\n")
    ((row, wave),) = read_waveforms(tmp_path / "m.csv", 24_000, failures=(failures := []))
    assert (row.text, [failure.id for failure in failures]) == ("hi", ["gone.wav"])
    np.testing.assert_array_equal(wave, waves["0/7.wav"])


def test_a_slower_codebook_is_stored_once_and_read_repeated(tmp_path):
    books = [{"size": 9, "rate": 1}, {"size": 9, "rate": 2}]
    record = {"format": 1, "sample_rate": 4, "frame_size": 4, "codebooks": books}
    record |= {"model": None, "decoder": "any"}
    row = Row("a", 8, None, None, "a", 0.0, None, 4, None, 1)
    with writing(Folder(tmp_path), record, Share()) as (writer, _):
        writer.add(Result([row], [np.array([[1, 2, 3], [4, 5, 6]], np.int32)]))
    assert rows_of(tmp_path)["a"]["codes"] == [[1, 4], [2, 3, 5, 6]]
    assert fasttok.open_tokens(tmp_path)["a"].codes.tolist() == [[1, 1, 4, 4], [2, 3, 5, 6]]
