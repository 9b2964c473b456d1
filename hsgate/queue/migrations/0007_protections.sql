-- The bank's protections when the write was accepted, as hindsight/bank_settings.py writes them. NULL if not known.
ALTER TABLE writes ADD COLUMN protections TEXT;
CREATE INDEX writes_without_protections ON writes (bank, caller) WHERE protections IS NULL;
DELETE FROM meta WHERE name = 'first_started';
