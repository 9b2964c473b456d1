-- What the gate was doing, as drain/timeline.py explains it. It replaces the samples, and the cause guessed from them.
CREATE TABLE timeline (
    slot         INTEGER NOT NULL,
    period_kind  TEXT NOT NULL,
    period_start REAL NOT NULL,
    activity     TEXT NOT NULL,
    first        REAL NOT NULL,
    last         REAL NOT NULL,
    seconds      REAL NOT NULL,
    PRIMARY KEY (slot, period_kind, period_start, activity)
) WITHOUT ROWID;

INSERT OR IGNORE INTO timeline
SELECT CAST(started_at / 300 AS INTEGER), kind, started_at, 'delivering', started_at, started_at + seconds, seconds
FROM periods WHERE seconds;
INSERT INTO meta SELECT 'timeline', json_object('worked', coalesce(json_extract(value, '$.seconds'), 0))
FROM meta WHERE name = 'savings';

DROP TABLE samples;
ALTER TABLE periods DROP COLUMN seconds;
ALTER TABLE periods DROP COLUMN shortfall;
ALTER TABLE periods ADD COLUMN due_by REAL;
ALTER TABLE periods ADD COLUMN oldest_left INTEGER;
