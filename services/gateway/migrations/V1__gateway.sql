CREATE TABLE projects (name text PRIMARY KEY);
INSERT INTO projects VALUES ('default');

CREATE TABLE keys (
    id text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY,
    project text NOT NULL REFERENCES projects,
    name text NOT NULL,
    role text NOT NULL,
    -- BLAKE3 of the key.
    hash bytea NOT NULL UNIQUE,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);
CREATE INDEX ON keys (project, number);

CREATE TABLE webhooks (
    id text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY,
    project text NOT NULL REFERENCES projects,
    url text NOT NULL,
    events text[] NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON webhooks (project, number);

CREATE TABLE deliveries (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    webhook text NOT NULL REFERENCES webhooks ON DELETE CASCADE,
    event_id text NOT NULL,
    event_type text NOT NULL,
    body text NOT NULL,
    status text NOT NULL DEFAULT 'pending',
    attempts integer NOT NULL DEFAULT 0,
    error text,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (webhook, event_id)
);
CREATE INDEX ON deliveries (webhook, number);
