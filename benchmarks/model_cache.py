"""Keeping the local models' raw outputs on disk, so that a second run of a benchmark needs no model run."""

import hashlib
import io
import sqlite3
import threading

import numpy as np

from llama_index_crag.encoder.model import Model


def add_cache_argument(parser):
    parser.add_argument(
        "--cache", type=keep_outputs, metavar="FILE", help="keep the models' outputs here; times then mean nothing"
    )


def keep_outputs(path):
    """From now on, each model that is loaded looks up its input in this SQLite file first."""
    database = sqlite3.connect(path, check_same_thread=False, isolation_level=None, timeout=60)
    database.executescript(
        "pragma journal_mode=wal; pragma synchronous=off; create table if not exists outputs(key primary key, value)"
    )
    lock, load = threading.Lock(), Model.__init__

    def load_with_cache(model, *args):
        load(model, *args)
        run = model._session.run

        def run_once(sequence):
            key = hashlib.md5(repr((model.fingerprint, sequence.ids)).encode()).digest()
            with lock:
                row = database.execute("select value from outputs where key = ?", [key]).fetchone()
            if row:
                return np.load(io.BytesIO(row[0]))
            output, stored = run(sequence), io.BytesIO()
            np.save(stored, output)
            with lock:
                database.execute("insert or replace into outputs values (?, ?)", [key, stored.getvalue()])
            return output

        model._session.run = run_once

    Model.__init__ = load_with_cache
    return path
