-- Script 3 copies a retain's whole body for each of its items that has no id. So it is shown none of those items.
CREATE TEMP TABLE unnamed (seq INTEGER PRIMARY KEY, document TEXT, body TEXT);
INSERT INTO unnamed SELECT seq, document, CAST(body AS TEXT) FROM writes JOIN bodies USING (seq) WHERE kind = 'no_id_batch';
UPDATE bodies SET body = CAST('{"items": []}' AS BLOB) WHERE seq IN (SELECT seq FROM unnamed);
