import json
import os
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from corpus.helpers import codes_of, rows_of, shard_names, write_clip, write_clips
from oracle import TINY, save_random_mimi

import fasttok
from fasttok import FasttokError
from fasttok.corpus.output import index, lease, record, shards, writer
from fasttok.corpus.output.folder import Draft, Folder
from fasttok.corpus.output.session import FINISHED, writing
from fasttok.corpus.share import Share
from fasttok.corpus.work import Result, Row

pytestmark = pytest.mark.filterwarnings("ignore::fasttok.corpus.tokenize.UnreadableAudioWarning")
RECORD = {"format": 1, "model": None, "input": "gone", "sample_rate": 1, "frame_size": 1}
RECORD |= {"codebooks": [{"size": 100, "rate": 1}], "decoder": "any"}


def test_a_rerun_does_only_what_is_new_changed_or_failed(tokenize, tmp_path, capsys):
    folder, out = write_clips(tmp_path / "in", 6), tmp_path / "out"
    (folder / "bad.wav").touch()
    (folder / "removed.wav").touch()
    assert len(tokenize(folder, out=out).errors) == 2
    write_clip(folder / "bad.wav", 3_000)
    write_clip(folder / "new.wav", 3_000)
    write_clip(folder / "0" / "1.wav", 9_000, seed=77)
    (folder / "0" / "2.txt").write_text("a new transcript")
    (folder / "0" / "3.wav").write_text("no longer audio")
    (folder / "removed.wav").unlink()
    corpus = tokenize(folder, out=out, decoders=2, progress=True)
    assert capsys.readouterr().err.startswith("4 clips")
    assert list(corpus.errors) == ["0/3.wav"]
    assert rows_of(out) == rows_of(tokenize(folder).path)
    before = shard_names(out)
    tokenize(folder.rename(tmp_path / "moved"), out=out)
    assert shard_names(out) == before
    assert len(before) == 1


def test_rows_outlive_audio_that_is_merely_missing(tokenize, tmp_path):
    write_clip(tmp_path / "a.wav", 3_000)
    (tmp_path / "m.csv").write_text("path\na.wav\n")
    before = codes_of(tokenize(tmp_path / "m.csv", out=tmp_path / "out"))
    (tmp_path / "a.wav").unlink()
    corpus = tokenize(tmp_path / "m.csv", out=tmp_path / "out")
    assert (codes_of(corpus), list(corpus.errors)) == (before, ["a.wav"])


def test_a_finished_archive_is_not_opened_again_and_a_lost_shard_is_redone(tokenize, tmp_path):
    archive, out = tmp_path / "a.tar", tmp_path / "out"
    with tarfile.open(archive, "w") as tar:
        tar.add(write_clips(tmp_path / "clips", 5), "clips")
    tokenize(archive, out=out)
    expected = rows_of(out)
    (out / shard_names(out)[0]).unlink()
    tokenize(archive, out=out)
    assert rows_of(out) == expected
    times = archive.stat()
    archive.write_bytes(b"?" * times.st_size)
    os.utime(archive, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert tokenize(archive, out=out).errors == {}


def test_other_settings_or_another_input_are_refused_by_name(tokenize, tiny_model, tmp_path):
    folder, out = write_clips(tmp_path / "in", 1), tmp_path / "out"
    tokenize(folder, out=out)
    before = rows_of(out)
    for options, message in [
        ({"model": save_random_mimi(tmp_path / "other", seed=1, **TINY)}, "weights sha256:"),
        ({"model": tiny_model, "codebooks": 4}, "codebooks 8 of size 64 there, 4 of size 64 here"),
        ({"model": tiny_model, "backend": "torch"}, "backend native there, torch here"),
        ({"split_channels": True}, "split_channels False there, True here"),
    ]:
        with pytest.raises(FasttokError, match=message):
            tokenize(folder, out=out, **options | ({"device": "cpu"} if "model" in options else {}))
    with pytest.raises(FasttokError, match=f"holds the tokens of {folder}"):
        tokenize(write_clips(tmp_path / "second", 1), out=out)
    assert rows_of(out) == before


def result_of(values):
    """A row for each id, whose only code and stamp are the value."""
    rows = [Row(id, 1, None, None, id, 0.0, None, 8_000, None, v) for id, v in values.items()]
    return Result(rows, [np.full((1, 1), value, np.int32) for value in values.values()])


def write(out, *batches, share=(0, 1)):
    with writing(Folder(out), RECORD, Share(*share)) as (sink, done):
        for batch in batches:
            sink.add(result_of({id: v for id, v in batch.items() if v not in done}))


@pytest.fixture
def eager_writer(monkeypatch):
    """A shard for every result."""
    monkeypatch.setattr(writer, "FIRST_INTERVAL", 0)
    monkeypatch.setattr(writer, "MERGE_AT", 3)


def test_death_before_any_file_operation_loses_and_doubles_nothing(
    tmp_path, monkeypatch, eager_writer
):
    old, new = {"a": 1, "b": 2, "c": 3}, [{"a": 11}, {"d": 4}, {"e": 5}, {"b": 12}]
    write(tmp_path / "base", old)
    for lives in count():
        out, operations = shutil.copytree(tmp_path / "base", tmp_path / str(lives)), count(1)

        def mortal(method, operations=operations, lives=lives):
            def call(self, name):
                if "leases" not in name and "drafts" not in name and next(operations) > lives:
                    raise SystemExit
                method(self, name)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(Draft, "publish", mortal(Draft.publish))
            patch.setattr(Folder, "remove", mortal(Folder.remove))
            try:
                write(out, *new)
                break
            except SystemExit:
                pass
        seen = {id: record.stamp for id, record in fasttok.open_tokens(out).items()}
        assert len(fasttok.open_tokens(out)) == len(seen)
        assert set(seen) >= set(old)
        assert all(fasttok.open_tokens(out)[id].stamp == stamp for id, stamp in seen.items())
        write(out, {"a": 1}, *new[1:])  # "a" has gone back to its first version
        stamps = {id: row["stamp"] for id, row in rows_of(out).items()}
        assert stamps == {"a": 1, "b": 12, "c": 3, "d": 4, "e": 5}
    assert lives > 12


def test_small_shards_are_merged_during_a_run_and_full_ones_left(
    tmp_path, eager_writer, monkeypatch
):
    with writing(Folder(tmp_path), RECORD, Share()) as (sink, _):
        for n in range(20):
            sink.add(result_of({f"{n}": n}))
            assert 1 <= len(shard_names(tmp_path)) < 3
    full = shard_names(tmp_path)
    monkeypatch.setattr(shards, "SMALL_SHARD_BYTES", 100)
    write(tmp_path, {"more": 99})
    assert shard_names(tmp_path)[:-1] == full
    assert len(rows_of(tmp_path)) == 21


def test_ids_whose_hashes_collide_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "keys_of", lambda ids: np.zeros(len(ids), np.int64))
    write(tmp_path, {"a": 1, "b": 2})
    write(tmp_path, {"a": 3, "c": 4})
    corpus = fasttok.open_tokens(tmp_path)
    assert {id: corpus[id].stamp for id in rows_of(tmp_path)} == {"a": 3, "b": 2, "c": 4}
    assert "d" not in corpus


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "BEAT", 0.02)
    monkeypatch.setattr(lease, "POLL", 0.01)


def test_a_second_run_is_refused_but_another_rank_is_not(tmp_path, quick_leases):
    with writing(Folder(tmp_path), RECORD, Share(0, 2)) as (sink, _):
        for share in [(0, 1), (0, 2), (1, 3)]:
            with pytest.raises(FasttokError, match=f"another run .*process {os.getpid()}"):
                write(tmp_path, {"x": 9}, share=share)
        with pytest.raises(FasttokError, match="other settings: backend None there"):
            writing(Folder(tmp_path), RECORD | {"backend": "torch"}, Share(1, 2)).__enter__()
        write(tmp_path, {"b": 2}, share=(1, 2))
        sink.add(result_of({"a": 1}))
    assert set(rows_of(tmp_path)) == {"a", "b"}
    assert len(shard_names(tmp_path)) == 1


def test_runs_that_start_at_once_cannot_corrupt_the_output(tmp_path, quick_leases):
    outcomes = []

    def run():
        try:
            outcomes.append(write(tmp_path, {"a": 1}, {"b": 2}))
        except lease.OutputBusy as error:
            outcomes.append(error)

    threads = [threading.Thread(target=run) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outcomes) == 6
    assert set(rows_of(tmp_path)) == {"a", "b"}


def test_many_ranks_can_start_and_finish_at_once(tmp_path, quick_leases):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda n: write(tmp_path, {f"{n}": n}, share=(n, 16)), range(16)))
    assert len(rows_of(tmp_path)) == 16
    assert len(shard_names(tmp_path)) == 1


def test_a_rank_finishes_though_another_tidies_its_draft_away(tmp_path, monkeypatch):
    publish, tidied = Draft.publish, []

    def after_a_tidying(draft, name):
        if name.startswith(FINISHED) and not tidied:
            tidied.append(name)
            write(tmp_path, {"b": 2}, share=(1, 2))
        publish(draft, name)

    monkeypatch.setattr(Draft, "publish", after_a_tidying)
    write(tmp_path, {"a": 1}, share=(0, 2))
    assert Folder(tmp_path).names(FINISHED) == ["0-of-2", "1-of-2"]
    assert set(rows_of(tmp_path)) == {"a", "b"}


def test_the_record_keeps_no_secret_of_a_url():
    made = record.new("model", "https://user:password@host/a.tar?token=secret", {})
    assert made["input"] == "https://host/a.tar"


def test_a_dead_machines_lease_expires(tmp_path, quick_leases, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY", 0.1)
    holder = {"host": "far", "processes": "far", "pid": os.getpid(), "share": [0, 1], "beat": 0}
    Folder(tmp_path).write(f"{lease.LEASES}/far", json.dumps(holder).encode())
    write(tmp_path, {"a": 1})
    assert set(rows_of(tmp_path)) == {"a"}


def test_a_run_that_has_lost_its_lease_publishes_nothing(tmp_path):
    session = writing(Folder(tmp_path), RECORD, Share())
    sink, _ = session.__enter__()
    sink.add(result_of({"a": 1}))
    shutil.rmtree(tmp_path / lease.LEASES)
    with pytest.raises(FasttokError, match="another run took over"):
        session.__exit__(None, None, None)
    assert shard_names(tmp_path) == []
