-- An operation's whole state is one of queue/lifecycle.py's, and one time says until when it may still land.
ALTER TABLE receipts RENAME COLUMN carrier TO remote_id;  -- Hindsight's id for the operation that delivered the write.
ALTER TABLE operations RENAME TO operations_2;
ALTER TABLE pending_consolidations RENAME TO pending_consolidations_2;
UPDATE writes SET kind = 'multi_item' WHERE kind = 'same_id_batch';

CREATE TABLE operations (
    id                TEXT PRIMARY KEY,
    state             TEXT NOT NULL DEFAULT 'prepared',
    kind              TEXT NOT NULL,  -- This and the columns below are explained in queue/model.py.
    bank              TEXT NOT NULL,
    is_batch          INTEGER NOT NULL,
    opened_at         REAL NOT NULL,
    may_land_until    REAL,
    remote_id         TEXT,
    record_changed_at REAL,
    latest_upload     TEXT,
    request_bytes     INTEGER  -- Until that is counted in the savings.
);
-- How long a doubt lasts is a setting, so one that had begun gets no time here, and starts over.
INSERT INTO operations
SELECT id,
       CASE WHEN in_doubt_since < 0 THEN 'released' WHEN state = 'abandoned' THEN 'failed'
            WHEN json_extract(remote, '$.ran_again') THEN 'rerun' ELSE state END,
       iif(kind = 'no_id_batch', 'retain', kind), bank, batch, opened_at,
       CASE WHEN in_doubt_since < 0 THEN 0
            WHEN state IN ('prepared', 'accepted', 'overdue')
            THEN (SELECT value + 30 FROM meta WHERE name = 'last_resend' AND value + 0 >= opened_at) END,
       json_extract(remote, '$.id'),
       iif(in_doubt_since < 0 OR state = 'abandoned', 1e12, json_extract(remote, '$.changed_at')),
       iif(kind = 'upload' AND json_type(remote, '$.after') IS NULL, '9999-01-01', json_extract(remote, '$.after')),
       size
FROM operations_2 o JOIN (SELECT operation, kind, bank, max(seq) FROM writes GROUP BY operation) ON operation = id
ORDER BY o.rowid;
DELETE FROM meta WHERE name = 'last_resend';

-- The drain attends at once to an operation whose documents are not backing off.
UPDATE documents
SET not_before = (SELECT iif(max(polled), NULL, coalesce(not_before, 0)) FROM runs r JOIN operations_2 ON id = operation
                  WHERE r.bank = documents.bank AND r.document = documents.document)
WHERE (bank, document) IN (SELECT bank, document FROM writes WHERE state IN ('submitted', 'revoked'));
DROP TABLE operations_2;

-- Fingerprints get plain names. An upload's has no digest, since the gate never sees its text.
CREATE TEMP TABLE fingerprints AS
SELECT old, json_object(
    'digest_after', json_extract(old, '$.after'),
    'length', json_extract(old, '$.length'),
    'digest_before', json_extract(old, '$.before'),
    'digest_if_doubled', json_extract(old, '$.twice'),
    'digests_if_deleted_first', json(coalesce(json_extract(old, '$.alone'), '[]')),
    'date', json_extract(old, '$.date'),
    'copy_lengths', json(coalesce(json_extract(old, '$.steps'), '[]')),
    'revision_before', json_extract(old, '$.prior'),
    'revises', json(iif(json_extract(old, '$.revises'), 'true', 'false'))) AS new
FROM (SELECT fingerprint AS old FROM runs UNION SELECT landed FROM writes WHERE landed IS NOT NULL);
UPDATE runs SET fingerprint = (SELECT new FROM fingerprints WHERE old = fingerprint);
UPDATE writes SET landed = (SELECT new FROM fingerprints WHERE old = landed) WHERE landed IS NOT NULL;
DROP TABLE fingerprints;
UPDATE runs SET fingerprint = json_set(fingerprint, '$.digest_after', NULL)
WHERE operation IN (SELECT id FROM operations WHERE kind = 'upload');

-- Format 1 kept items with no id as they came. They get the id under which they were listed, as new ones do.
-- Hindsight has named the document of one that is under way, so unless that completes, only the operator can tell.
UPDATE runs SET fingerprint = json_set(fingerprint, '$.digest_before', 'unknown')
WHERE operation IN (SELECT operation FROM writes WHERE kind = 'no_id_batch');
CREATE TEMP TABLE items AS
SELECT seq, key AS number, value AS item, body,
       operation IS NULL AND EXISTS (  -- Before 0.9.1, Hindsight refuses items that share an id.
           SELECT 1 FROM (SELECT json_extract(json_extract(value, '$'), '$.api_version') AS version
                          FROM meta WHERE name = 'version')
           WHERE version GLOB '0.8.*' OR version = '0.9.0') AS apart,
       document, (SELECT seq FROM sqlite_sequence WHERE name = 'writes') + row_number() OVER (ORDER BY seq, key) AS new_seq
FROM (SELECT seq, document, operation, CAST(body AS TEXT) AS body FROM writes JOIN bodies USING (seq)
      WHERE kind = 'no_id_batch'), json_each(body, '$.items');
UPDATE items SET document = document || '-' || number WHERE apart AND number;
UPDATE items SET item = json_set(item, '$.document_id', document);
UPDATE bodies
SET body = CAST(json_set(CAST(body AS TEXT), '$.items', json(
    (SELECT json_group_array(json(item)) FROM items WHERE seq = bodies.seq AND NOT (apart AND number)))) AS BLOB)
WHERE seq IN (SELECT seq FROM items);
UPDATE writes SET kind = iif(seq IN (SELECT seq FROM items WHERE apart), 'retain', 'multi_item') WHERE kind = 'no_id_batch';
DELETE FROM items WHERE NOT (apart AND number);
INSERT INTO writes (seq, state, kind, bank, document, caller, headers, mode, tags, size, accepted_at, queued_at, urgent,
                    traceparent, patch, attempts, error, absent_since, restored)
SELECT new_seq, state, kind, bank, items.document, caller, headers, mode, tags, length(item), accepted_at, queued_at, urgent,
       traceparent, patch, attempts, error, absent_since, restored
FROM items JOIN writes USING (seq);
INSERT INTO bodies SELECT new_seq, CAST(json_set(body, '$.items', json_array(json(item))) AS BLOB) FROM items;
INSERT INTO receipts (seq, id, caller, bank, items_count, digest, created_at, status)
SELECT new_seq, id, caller, bank, items_count, digest, created_at, status FROM items JOIN receipts USING (seq);
DELETE FROM documents WHERE first_seq IN (SELECT new_seq FROM items JOIN writes USING (seq) WHERE state = 'set_aside');
DROP TABLE items;

-- Banks that are to be consolidated. No key is kept with them.
CREATE TABLE pending_consolidations (
    bank       TEXT NOT NULL,
    caller     TEXT NOT NULL,
    size       INTEGER NOT NULL,
    first_at   REAL NOT NULL,
    last_at    REAL NOT NULL,
    operation  TEXT,
    not_before REAL,
    failures   INTEGER NOT NULL DEFAULT 0,
    changes    INTEGER NOT NULL DEFAULT 1,  -- Counts what has called for a consolidation.
    covered    INTEGER NOT NULL DEFAULT 0,  -- That count when `operation` was started.
    PRIMARY KEY (bank, caller)
);
INSERT INTO pending_consolidations
SELECT bank, caller, size, first_at, last_at, operation, not_before, failures, 1, 1 FROM pending_consolidations_2;
DROP TABLE pending_consolidations_2;
