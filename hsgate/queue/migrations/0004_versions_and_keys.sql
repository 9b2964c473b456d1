-- A superseded replace keeps only what the next one lacks. queue/bodies.py explains these.
ALTER TABLE writes ADD COLUMN next_version INTEGER;
ALTER TABLE writes ADD COLUMN shared INTEGER NOT NULL DEFAULT 0;
ALTER TABLE writes ADD COLUMN is_prefix INTEGER NOT NULL DEFAULT 0;
CREATE INDEX writes_by_next_version ON writes (next_version) WHERE next_version IS NOT NULL;

-- A write whose key no longer works keeps its place in its document's order, unless it has already lost it.
UPDATE writes SET state = 'needs_key'
WHERE state = 'set_aside' AND error LIKE 'Hindsight refused the key (HTTP 401)%' AND overtaken IS NULL;
DROP INDEX writes_set_aside;
CREATE INDEX writes_set_aside ON writes (seq)
WHERE state IN ('needs_key', 'revoked_set_aside', 'set_aside', 'submitted_set_aside');
CREATE INDEX writes_awaiting_key ON writes (bank, document)
WHERE state IN ('needs_key', 'revoked_set_aside', 'submitted_set_aside');

-- queue/tenants.py explains it.
CREATE TABLE bank_identities (
    bank       TEXT NOT NULL,
    caller     TEXT NOT NULL,
    created_at TEXT NOT NULL,
    PRIMARY KEY (bank, caller)
) WITHOUT ROWID;
