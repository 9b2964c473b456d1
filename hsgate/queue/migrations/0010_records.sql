-- The timeline of activities gives way to plain records. drain/history.py and queue/fates.py explain them.
CREATE TABLE samples (
    slot           INTEGER PRIMARY KEY,  -- Five minutes of the wall clock.
    backlog        INTEGER,
    people_seconds REAL NOT NULL,
    memory_seconds REAL NOT NULL
);
INSERT INTO samples
SELECT slot + CAST(round(coalesce((SELECT value FROM meta WHERE name = 'skew'), 0) / 300.0) AS INTEGER), NULL,
       total(seconds * (activity = 'chat')), total(seconds * (activity IN ('delivering', 'consolidating')))
FROM timeline GROUP BY slot;

ALTER TABLE periods DROP COLUMN due_by;
ALTER TABLE periods ADD COLUMN last_error TEXT;
ALTER TABLE periods ADD COLUMN seconds REAL NOT NULL DEFAULT 0;
UPDATE periods SET oldest_left = iif(kind = 'flush', oldest_left, NULL), seconds = (
    SELECT total(t.seconds) FROM timeline t
    WHERE period_kind = kind AND period_start = started_at AND activity IN ('delivering', 'consolidating'));
DROP TABLE timeline;

UPDATE meta SET value = json_set(
    value, '$.seconds', coalesce((SELECT json_extract(value, '$.worked') FROM meta WHERE name = 'timeline'), 0))
WHERE name = 'savings';
UPDATE meta SET value = json_set(value, '$.clients', json_object(
    'seen', json(coalesce(json_extract(value, '$.service.seen'), '{}')),
    'incidents', json(coalesce(json_extract(value, '$.service.harms'), '{}'))))
WHERE name = 'timeline';
UPDATE meta SET name = 'history', value = json_remove(value, '$.worked', '$.service') WHERE name = 'timeline';

ALTER TABLE writes ADD COLUMN changed_at REAL;  -- When it was set aside or superseded, by the wall clock.
CREATE TABLE fates (
    seq            INTEGER PRIMARY KEY,
    bank           TEXT NOT NULL,
    document       TEXT NOT NULL,
    caller         TEXT NOT NULL,
    mode           TEXT NOT NULL,
    size           INTEGER NOT NULL,
    accepted_at    REAL NOT NULL,
    operation      TEXT,
    fate           TEXT NOT NULL,
    changed_at     REAL NOT NULL,
    new_facts      INTEGER,  -- What its operation gave, if that carried no other document.
    document_facts INTEGER   -- Otherwise, what its document had afterwards.
);
CREATE INDEX fates_by_document ON fates (bank, document);
CREATE INDEX fates_by_time ON fates (changed_at);
