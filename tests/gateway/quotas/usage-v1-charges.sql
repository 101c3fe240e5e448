-- Version 1 of usage.sqlite3, with charges. Every later release must read it, so add a sample and do not edit this one.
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
CREATE TABLE daily_charges (
    service TEXT NOT NULL,
    day TEXT NOT NULL,
    tenant TEXT NOT NULL,
    requests INTEGER NOT NULL,
    prompt INTEGER NOT NULL,
    cached INTEGER NOT NULL,
    generated INTEGER NOT NULL,
    cost TEXT NOT NULL,
    PRIMARY KEY (service, day, tenant)
) WITHOUT ROWID;
INSERT INTO "daily_charges" VALUES('api','2024-09-30','acme',3,30,0,3,'5');
INSERT INTO "daily_charges" VALUES('api','2024-10-03','acme',7,900,64,99,'12000000.000000000001');
INSERT INTO "daily_charges" VALUES('api','2024-10-04','acme',5,600,0,40,'0.25');
COMMIT;
