-- Writes and operations get the named states of core/lifecycle.py, and an operation may hold several documents.
ALTER TABLE facts RENAME TO meta;
ALTER TABLE debts RENAME TO pending_consolidations;
ALTER TABLE documents RENAME COLUMN place TO position;
ALTER TABLE receipts RENAME COLUMN ticket TO supersede_group;
ALTER TABLE receipts ADD COLUMN carrier TEXT;  -- The operation that delivered the write.
ALTER TABLE receipts ADD COLUMN uploaded TEXT;  -- The document, if the write is an upload.
ALTER TABLE writes RENAME TO writes_1;
ALTER TABLE operations RENAME TO operations_1;

CREATE TABLE writes (
    seq             INTEGER PRIMARY KEY AUTOINCREMENT,
    state           TEXT NOT NULL DEFAULT 'waiting',
    kind            TEXT NOT NULL,
    bank            TEXT NOT NULL,
    document        TEXT NOT NULL,
    caller          TEXT NOT NULL,
    headers         TEXT NOT NULL,
    mode            TEXT NOT NULL,
    tags            TEXT NOT NULL,
    size            INTEGER NOT NULL,
    accepted_at     REAL NOT NULL,  -- By the wall clock.
    queued_at       REAL NOT NULL,  -- By the monotonic clock, as all times in `documents` and `operations` are.
    urgent          INTEGER NOT NULL,
    traceparent     TEXT,
    supersede_group INTEGER,  -- Receipts in this group are of writes that this one absorbed, and end as it does.
    absorbed        INTEGER NOT NULL DEFAULT 0,
    absorbed_size   INTEGER NOT NULL DEFAULT 0,
    patch           TEXT,
    operation       TEXT,
    attempts        INTEGER NOT NULL DEFAULT 0,
    error           TEXT,
    landed          TEXT,  -- This and the next three are explained in core/writes.py.
    overtaken       TEXT,
    absent_since    REAL,
    restored        INTEGER NOT NULL DEFAULT 0,
    file            TEXT  -- An upload's, in `chunks`.
);
INSERT INTO sqlite_sequence SELECT 'writes', seq FROM sqlite_sequence WHERE name = 'writes_1';
INSERT INTO writes
SELECT seq,
       CASE WHEN o.id IS NOT NULL THEN iif(revoked, 'revoked', 'submitted') || iif(dead, '_set_aside', '')
            WHEN dead THEN 'set_aside' WHEN landed IS NOT NULL THEN 'needs_repair' ELSE 'waiting' END,
       CASE shape WHEN 'single' THEN 'retain' WHEN 'shared' THEN 'same_id_batch' ELSE 'no_id_batch' END,
       w.bank, w.document, caller, headers, mode, tags, size, accepted_at, accepted_at, urgent, traceparent,
       ticket, 0, 0, w.patch, o.id, attempts, error, landed, overtaken, absent_since, restored, NULL
FROM writes_1 w LEFT JOIN operations_1 o ON o.id = w.operation;

CREATE TABLE operations (
    id             TEXT PRIMARY KEY,
    state          TEXT NOT NULL DEFAULT 'prepared',
    batch          INTEGER NOT NULL DEFAULT 0,  -- It was sent with several documents.
    opened_at      REAL NOT NULL,
    polled         INTEGER NOT NULL DEFAULT 1,  -- The drain resumes it first. Otherwise it waits with its documents.
    in_doubt_since REAL,
    size           INTEGER,  -- Of its request, until that is counted in the savings.
    remote         TEXT NOT NULL DEFAULT '{}'
);
INSERT INTO operations
SELECT id,
       CASE WHEN unsure_since IS NOT NULL THEN 'in_doubt' WHEN NOT acknowledged THEN 'prepared'
            WHEN overdue THEN 'overdue' ELSE 'accepted' END,
       0, opened_at, watched, unsure_since, NULL, '{}'
FROM operations_1 ORDER BY rowid;

-- Each document's share of an operation.
CREATE TABLE runs (
    operation   TEXT NOT NULL,
    bank        TEXT NOT NULL,
    document    TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    patch       TEXT,
    UNIQUE (operation, document)
);
INSERT INTO runs SELECT id, bank, document, fingerprint, patch FROM operations_1;

CREATE TABLE chunks (file TEXT NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (file, number));

-- The ids of the callers whose keys Hindsight has accepted.
CREATE TABLE accepted_keys (caller TEXT PRIMARY KEY) WITHOUT ROWID;

-- The last week's windows and flushes, as core/periods.py explains them, and the backlog over that time.
CREATE TABLE periods (
    id         INTEGER PRIMARY KEY,
    kind       TEXT NOT NULL,
    started_at REAL NOT NULL,
    until      REAL NOT NULL,
    ended      INTEGER NOT NULL DEFAULT 0,
    delivered  INTEGER NOT NULL DEFAULT 0,
    failures   INTEGER NOT NULL DEFAULT 0,
    set_aside  INTEGER NOT NULL DEFAULT 0,
    seconds    REAL NOT NULL DEFAULT 0,
    "left"     INTEGER NOT NULL DEFAULT 0,
    shortfall  TEXT
);
CREATE TABLE samples (at INTEGER PRIMARY KEY, writes INTEGER NOT NULL);

-- Running counts, so that metrics and status cost the same whatever the backlog.
CREATE TABLE counters (
    bank   TEXT NOT NULL,
    caller TEXT NOT NULL,
    state  TEXT NOT NULL,
    writes INTEGER NOT NULL,
    size   INTEGER NOT NULL,
    PRIMARY KEY (bank, caller, state)
) WITHOUT ROWID;
INSERT INTO counters SELECT bank, caller, state, count(*), sum(size) FROM writes GROUP BY bank, caller, state;

DROP TABLE writes_1;
DROP TABLE operations_1;
DROP TABLE tallies;
CREATE INDEX writes_by_document ON writes (bank, document);
CREATE INDEX writes_by_operation ON writes (operation, document) WHERE operation IS NOT NULL;
CREATE INDEX writes_by_file ON writes (file) WHERE file IS NOT NULL;
CREATE INDEX writes_set_aside ON writes (seq) WHERE state IN ('revoked_set_aside', 'set_aside', 'submitted_set_aside');

CREATE TRIGGER write_added AFTER INSERT ON writes BEGIN
    INSERT INTO counters VALUES (new.bank, new.caller, new.state, 1, new.size)
    ON CONFLICT (bank, caller, state) DO UPDATE SET writes = writes + 1, size = size + new.size;
    INSERT INTO documents (position, first_seq, bank, document, writes, size, first_at, last_at, urgent)
    VALUES (new.seq, new.seq, new.bank, new.document, 1, new.size, new.queued_at, new.queued_at, new.urgent)
    ON CONFLICT (bank, document) DO UPDATE
    SET writes = writes + 1, size = size + new.size, last_at = new.queued_at, urgent = urgent OR new.urgent;
END;

CREATE TRIGGER write_changed AFTER UPDATE OF bank, caller, state ON writes BEGIN
    INSERT INTO counters VALUES (new.bank, new.caller, new.state, 1, new.size)
    ON CONFLICT (bank, caller, state) DO UPDATE SET writes = writes + 1, size = size + new.size;
    UPDATE counters SET writes = writes - 1, size = size - old.size
    WHERE bank = old.bank AND caller = old.caller AND state = old.state;
    DELETE FROM counters WHERE bank = old.bank AND caller = old.caller AND writes = 0;
END;

CREATE TRIGGER write_removed AFTER DELETE ON writes BEGIN
    DELETE FROM bodies WHERE seq = old.seq;
    UPDATE counters SET writes = writes - 1, size = size - old.size
    WHERE bank = old.bank AND caller = old.caller AND state = old.state;
    DELETE FROM counters WHERE bank = old.bank AND caller = old.caller AND writes = 0;
END;
