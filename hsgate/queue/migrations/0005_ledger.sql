-- drain/ledger.py explains these.
ALTER TABLE periods ADD COLUMN superseded INTEGER NOT NULL DEFAULT 0;
ALTER TABLE operations ADD COLUMN period INTEGER;
CREATE TABLE unlogged_entries (id INTEGER PRIMARY KEY AUTOINCREMENT, line TEXT NOT NULL);

-- The time of operations has not been added up before.
UPDATE meta SET value = json_set(value, '$.untimed_operations', coalesce(json_extract(value, '$.operations'), 0))
WHERE name = 'savings';
