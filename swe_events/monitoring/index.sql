-- The monitor's index. Raise FORMAT_VERSION in index.py with any change, and old indexes are built again.
PRAGMA journal_mode = WAL;

CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID;
CREATE TABLE steps (step INTEGER PRIMARY KEY, at REAL, metrics TEXT, skipped TEXT);
CREATE TABLE batches (step INTEGER PRIMARY KEY, version INTEGER, ids BLOB, shaped_rewards BLOB);
CREATE TABLE versions (version INTEGER PRIMARY KEY, step INTEGER);
CREATE TABLE version_values (version INTEGER, curve TEXT, value REAL, PRIMARY KEY (version, curve)) WITHOUT ROWID;
CREATE TABLE masks (id TEXT PRIMARY KEY, offset INTEGER) WITHOUT ROWID;

-- `serial` rises with every change, so a reader can ask for what is new.
CREATE TABLE points (serial INTEGER PRIMARY KEY AUTOINCREMENT, curve TEXT, step INTEGER, value REAL, UNIQUE (curve, step));
CREATE INDEX points_by_curve ON points (curve, step, value);

CREATE TABLE incidents (id TEXT UNIQUE, at REAL, service TEXT, kind TEXT, detail TEXT);
CREATE INDEX incidents_by_time ON incidents (at);
CREATE INDEX incidents_by_kind ON incidents (kind);

CREATE TABLE drops (id TEXT UNIQUE, "group" INTEGER, reason TEXT, detail TEXT, episodes INTEGER, closes_group INTEGER);
CREATE INDEX drops_by_group ON drops ("group");

-- `offset` is the record's in `trajectories`. `outcome` is `waiting`, `trained` or a drop's reason.
-- Rows are narrow, so that a filter can scan a million of them.
CREATE TABLE episodes (
    offset INTEGER PRIMARY KEY, id TEXT UNIQUE, "group" INTEGER, task_id TEXT, task_set TEXT, reward REAL,
    passed INTEGER, tokens INTEGER, turns INTEGER, finish_reason TEXT, rule TEXT, outcome TEXT, step INTEGER
);
CREATE INDEX episodes_by_task ON episodes (task_id);
CREATE INDEX episodes_by_group ON episodes ("group");
CREATE TABLE excerpts (offset INTEGER PRIMARY KEY, excerpt TEXT);
CREATE VIRTUAL TABLE texts USING fts5 (text, content = '', columnsize = 0);

-- Outcomes of episodes whose own records have not been read yet.
CREATE TABLE unread (id TEXT PRIMARY KEY, outcome TEXT, step INTEGER) WITHOUT ROWID;

-- The number of episodes with each value of a column: the ledger, and the choices that filters offer.
CREATE TABLE tallies (field TEXT, value TEXT NOT NULL, count INTEGER, PRIMARY KEY (field, value)) WITHOUT ROWID;

CREATE TRIGGER episode_added AFTER INSERT ON episodes BEGIN
    DELETE FROM unread WHERE id = new.id;
    INSERT INTO tallies
    SELECT field, value, 1
    FROM (
        SELECT 'outcome' AS field, new.outcome AS value
        UNION ALL SELECT 'task_set', new.task_set
        UNION ALL SELECT 'finish_reason', new.finish_reason
        UNION ALL SELECT 'rule', new.rule
    )
    WHERE value IS NOT NULL
    ON CONFLICT DO UPDATE SET count = count + 1;
END;

CREATE TRIGGER episode_settled AFTER UPDATE OF outcome ON episodes BEGIN
    UPDATE tallies SET count = count - 1 WHERE field = 'outcome' AND value = old.outcome;
    INSERT INTO tallies VALUES ('outcome', new.outcome, 1) ON CONFLICT DO UPDATE SET count = count + 1;
END;
