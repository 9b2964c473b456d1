-- A flush takes the writes that came by a certain time. One that is under way takes those that are queued now.
UPDATE meta SET value = (
    SELECT json_group_array(json_insert(flush.value, '$[#]', (SELECT coalesce(max(last_at), 0) + 0.001 FROM documents)))
    FROM json_each(meta.value) flush)
WHERE name = 'flushes';
