-- The items that script 3 was not shown get their document's id, and the mark that `parse.py` gives such a write.
UPDATE bodies SET body = (
    SELECT CAST(json_set(u.body, '$.hsgate_chose_the_id', json('true'), '$.items', json(
        (SELECT json_group_array(json_set(value, '$.document_id', u.document)) FROM json_each(u.body, '$.items')))) AS BLOB)
    FROM unnamed u WHERE u.seq = bodies.seq)
WHERE seq IN (SELECT seq FROM unnamed);
DROP TABLE unnamed;
