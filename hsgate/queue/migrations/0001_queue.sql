-- One accepted retain of one document. Bodies have a table of their own so that scans never read them.
CREATE TABLE writes (
    seq          INTEGER PRIMARY KEY AUTOINCREMENT,
    bank         TEXT NOT NULL,
    document     TEXT NOT NULL,
    caller       TEXT NOT NULL,
    headers      TEXT NOT NULL,
    shape        TEXT NOT NULL,
    mode         TEXT NOT NULL,
    tags         TEXT NOT NULL,
    size         INTEGER NOT NULL,
    accepted_at  REAL NOT NULL,
    urgent       INTEGER NOT NULL,
    traceparent  TEXT,
    ticket       INTEGER,  -- Receipts that hold this ticket are of superseded writes, and share this one's fate.
    patch        TEXT,
    operation    TEXT,
    attempts     INTEGER NOT NULL DEFAULT 0,
    error        TEXT,
    landed       TEXT,
    dead         INTEGER NOT NULL DEFAULT 0,
    overtaken    TEXT,
    absent_since REAL,
    restored     INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX writes_by_document ON writes (bank, document, dead);
CREATE INDEX writes_by_operation ON writes (operation) WHERE operation IS NOT NULL;
CREATE INDEX writes_set_aside ON writes (seq) WHERE dead;

CREATE TABLE bodies (seq INTEGER PRIMARY KEY, body BLOB NOT NULL);

-- One row for each document with live writes: what the drain chooses from.
CREATE TABLE documents (
    place      INTEGER PRIMARY KEY,  -- The seq of its first write, or of the first that a replace superseded.
    first_seq  INTEGER NOT NULL,
    bank       TEXT NOT NULL,
    document   TEXT NOT NULL,
    writes     INTEGER NOT NULL,
    size       INTEGER NOT NULL,
    first_at   REAL NOT NULL,
    last_at    REAL NOT NULL,
    urgent     INTEGER NOT NULL,
    not_before REAL,
    failures   INTEGER NOT NULL DEFAULT 0,
    max_run    INTEGER,  -- Set while a failing run is being narrowed to the bad write.
    UNIQUE (bank, document)
);
CREATE INDEX documents_by_bank ON documents (bank);
CREATE INDEX documents_urgent ON documents (place) WHERE urgent;
CREATE INDEX documents_held ON documents (not_before) WHERE not_before IS NOT NULL;

-- Requests that Hindsight may have.
CREATE TABLE operations (
    id           TEXT PRIMARY KEY,
    bank         TEXT NOT NULL,
    document     TEXT NOT NULL,
    fingerprint  TEXT NOT NULL,
    opened_at    REAL NOT NULL,
    watched      INTEGER NOT NULL DEFAULT 1,
    acknowledged INTEGER NOT NULL DEFAULT 0,
    overdue      INTEGER NOT NULL DEFAULT 0,
    unsure_since REAL,
    revoked      INTEGER NOT NULL DEFAULT 0,
    patch        TEXT
);

-- One row for each write, which outlives it without the content, to answer polls and replays.
CREATE TABLE receipts (
    seq               INTEGER PRIMARY KEY,
    id                TEXT NOT NULL,
    caller            TEXT NOT NULL,
    bank              TEXT NOT NULL,
    items_count       INTEGER NOT NULL,
    digest            TEXT,
    created_at        REAL NOT NULL,
    ticket            INTEGER,
    status            TEXT NOT NULL DEFAULT 'pending',
    ended_at          REAL,
    extraction_errors INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX receipts_by_id ON receipts (id);
CREATE INDEX receipts_by_ticket ON receipts (ticket) WHERE ticket IS NOT NULL;
CREATE INDEX receipts_by_end ON receipts (ended_at) WHERE ended_at IS NOT NULL;

-- Banks that are owed a consolidation.
CREATE TABLE debts (
    bank       TEXT NOT NULL,
    caller     TEXT NOT NULL,
    headers    TEXT NOT NULL,
    size       INTEGER NOT NULL,
    first_at   REAL NOT NULL,
    last_at    REAL NOT NULL,
    operation  TEXT,
    not_before REAL,
    failures   INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (bank, caller)
);

-- Small JSON values: the pause, flushes, forecasts, savings and Hindsight's last version.
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- Running counts, so that metrics and status cost the same whatever the backlog.
CREATE TABLE tallies (
    bank   TEXT NOT NULL,
    caller TEXT NOT NULL,
    live   INTEGER NOT NULL,
    dead   INTEGER NOT NULL,
    size   INTEGER NOT NULL,
    PRIMARY KEY (bank, caller)
) WITHOUT ROWID;
CREATE TABLE banks (bank TEXT PRIMARY KEY, documents INTEGER NOT NULL) WITHOUT ROWID;

CREATE TRIGGER write_added AFTER INSERT ON writes BEGIN
    INSERT INTO tallies VALUES (new.bank, new.caller, 1, 0, new.size)
    ON CONFLICT (bank, caller) DO UPDATE SET live = live + 1, size = size + new.size;
    INSERT INTO documents (place, first_seq, bank, document, writes, size, first_at, last_at, urgent)
    VALUES (new.seq, new.seq, new.bank, new.document, 1, new.size, new.accepted_at, new.accepted_at, new.urgent)
    ON CONFLICT (bank, document) DO UPDATE
    SET writes = writes + 1, size = size + new.size, last_at = new.accepted_at, urgent = urgent OR new.urgent;
END;

CREATE TRIGGER write_changed AFTER UPDATE OF bank, caller, dead ON writes BEGIN
    INSERT INTO tallies VALUES (new.bank, new.caller, NOT new.dead, new.dead, new.size * (NOT new.dead))
    ON CONFLICT (bank, caller) DO UPDATE
    SET live = live + excluded.live, dead = dead + excluded.dead, size = size + excluded.size;
    UPDATE tallies SET live = live - (NOT old.dead), dead = dead - old.dead, size = size - old.size * (NOT old.dead)
    WHERE bank = old.bank AND caller = old.caller;
    DELETE FROM tallies WHERE bank = old.bank AND caller = old.caller AND live + dead = 0;
END;

CREATE TRIGGER write_removed AFTER DELETE ON writes BEGIN
    DELETE FROM bodies WHERE seq = old.seq;
    DELETE FROM operations WHERE id = old.operation AND NOT EXISTS (SELECT 1 FROM writes WHERE operation = old.operation);
    UPDATE tallies SET live = live - (NOT old.dead), dead = dead - old.dead, size = size - old.size * (NOT old.dead)
    WHERE bank = old.bank AND caller = old.caller;
    DELETE FROM tallies WHERE bank = old.bank AND caller = old.caller AND live + dead = 0;
END;

CREATE TRIGGER document_added AFTER INSERT ON documents BEGIN
    INSERT INTO banks VALUES (new.bank, 1) ON CONFLICT (bank) DO UPDATE SET documents = documents + 1;
END;

CREATE TRIGGER document_removed AFTER DELETE ON documents BEGIN
    UPDATE banks SET documents = documents - 1 WHERE bank = old.bank;
    DELETE FROM banks WHERE bank = old.bank AND documents = 0;
END;
