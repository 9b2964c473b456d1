-- Whether the drain has moved on from an operation is a column of its own, and `not_before` is only ever a time.
ALTER TABLE operations ADD COLUMN postponed INTEGER NOT NULL DEFAULT 0;
UPDATE operations SET postponed = 1 WHERE id IN (
    SELECT operation FROM runs JOIN documents USING (bank, document) GROUP BY operation HAVING min(not_before IS NOT NULL));
UPDATE documents SET not_before = NULL WHERE not_before = 0;
