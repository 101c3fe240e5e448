-- Version 1 of usage.sqlite3. Every later release must read it, so add a new sample instead of editing this one.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE daily_usage (
    service TEXT NOT NULL,
    day TEXT NOT NULL,
    tenant TEXT NOT NULL,
    tokens INTEGER NOT NULL,
    PRIMARY KEY (service, day, tenant)
) WITHOUT ROWID;
INSERT INTO "daily_usage" VALUES('api','2024-01-01','acme',111);
INSERT INTO "daily_usage" VALUES('api','2024-10-03','acme',999);
INSERT INTO "daily_usage" VALUES('api','2024-10-04','acme',640);
INSERT INTO "daily_usage" VALUES('other-api','2024-10-04','acme',5);
COMMIT;
