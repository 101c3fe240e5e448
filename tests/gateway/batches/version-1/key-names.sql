-- What a release with named keys adds to jobs.sql. Never edit it.
CREATE TABLE batch_keys (batch TEXT PRIMARY KEY, name TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "batch_keys" VALUES('batch_18f48c8c9b0ea8933dc94275401a','ci');
CREATE TRIGGER forget_key AFTER DELETE ON batches BEGIN DELETE FROM batch_keys WHERE batch = old.id; END;
