-- Every service has these tables, in its own schema.

CREATE TABLE chores (
    kind text NOT NULL,
    subject text NOT NULL,
    due timestamptz NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    token text,
    PRIMARY KEY (kind, subject)
);
CREATE INDEX ON chores (due);

CREATE TABLE outbox (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    event json NOT NULL,
    published boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON outbox (number) WHERE NOT published;
CREATE INDEX ON outbox (created_at);

-- One row: the JetStream stream that was last published to, and how far it had got.
CREATE TABLE outbox_stream (created bigint NOT NULL, last_sequence bigint NOT NULL);
INSERT INTO outbox_stream VALUES (0, 0);

CREATE TABLE idempotency (
    -- A hash of the project and the Idempotency-Key.
    key bytea PRIMARY KEY,
    request bytea NOT NULL,
    resource text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON idempotency (created_at);

-- Has a row once a folder has been marked as the blob store. After that, a folder without the mark is the wrong one.
CREATE TABLE blob_folder (marked boolean PRIMARY KEY);
