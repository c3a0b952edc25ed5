"""A run's hold on its output, from the first lease to the last tidying."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from fasttok.corpus.output import record as records
from fasttok.corpus.output.folder import Folder
from fasttok.corpus.output.index import NOTHING, Index
from fasttok.corpus.output.journal import Journal
from fasttok.corpus.output.lease import Lease, OutputBusy
from fasttok.corpus.output.record import Record
from fasttok.corpus.output.shards import read_columns
from fasttok.corpus.output.tables import to_numpy
from fasttok.corpus.output.tidy import tidy
from fasttok.corpus.output.writer import Writer
from fasttok.corpus.plan import Done
from fasttok.corpus.share import Share
from fasttok.corpus.work import STATE

FINISHED = f"{STATE}/finished"


@contextmanager
def writing(folder: Folder, record: Record, share: Share) -> Iterator[tuple[Writer, Done]]:
    _tidy_if_alone(folder, record)  # so that no replaced row passes for done
    with Lease(folder, share) as lease:
        records.agree(folder, record, alone=False)
        folder.remove(mark := f"{FINISHED}/{share.rank}-of-{share.world}")
        done, writer = _done(folder), Writer(folder, record, share, lease)
        try:
            yield writer, done
        finally:
            writer.close()
    done.stamps = NOTHING  # the index needs the memory
    _tidy_if_alone(folder, record)
    if share.world > 1:
        folder.write(mark, b"")


def ends_the_job(folder: Folder, share: Share) -> bool:
    """Whether all ranks have finished. The marks that tell so are used up."""
    marks = [name for name in folder.names(FINISHED) if name.endswith(f"-of-{share.world}")]
    if share.world > 1 and len(marks) < share.world:
        return False
    for mark in marks:
        folder.remove(f"{FINISHED}/{mark}")
    return True


def _tidy_if_alone(folder: Folder, record: Record) -> None:
    """Of a job's ranks, the first to start and the last to finish find the output free."""
    with suppress(OutputBusy), Lease(folder, None) as lease:
        records.agree(folder, record, alone=True)
        tidy(folder, record, lease)


def _done(folder: Folder) -> Done:
    index, shards = Index.saved(folder), set(folder.shards())
    known = set(index.shards) if shards.issuperset(index.shards) else set()
    parts = [index.stamps if known else NOTHING]
    for name in shards - known:
        with suppress(FileNotFoundError):  # another rank merged it, so it is not of our share
            parts += (to_numpy(batch["stamp"]) for batch in read_columns(folder, name, ["stamp"]))
    stamps = np.concatenate(parts, dtype=np.int64)
    stamps.sort()
    return Done(stamps, Journal(folder).archives)
