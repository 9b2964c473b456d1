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
ALTER TABLE periods RENAME TO periods_7;
CREATE TABLE periods (
    id          INTEGER PRIMARY KEY,
    kind        TEXT NOT NULL,
    started_at  REAL NOT NULL,
    until       REAL NOT NULL,
    ended       INTEGER NOT NULL DEFAULT 0,
    delivered   INTEGER NOT NULL DEFAULT 0,
    superseded  INTEGER NOT NULL DEFAULT 0,
    failures    INTEGER NOT NULL DEFAULT 0,
    set_aside   INTEGER NOT NULL DEFAULT 0,
    "left"      INTEGER NOT NULL DEFAULT 0,
    due_by      REAL,
    oldest_left INTEGER
);
INSERT INTO periods
SELECT id, kind, started_at, until, ended, delivered, superseded, failures, set_aside, "left", NULL, NULL FROM periods_7;
DROP TABLE periods_7;
