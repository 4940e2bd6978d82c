CREATE TABLE models (
    id text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY,
    project text NOT NULL,
    name text NOT NULL,
    commit text NOT NULL,
    uploaded boolean NOT NULL,
    -- The branch or tag that comes to stand for it once it has arrived.
    revision text,
    -- The secret that it is fetched with.
    secret text,
    -- Whether all of it came without a token, so that other projects may share its blobs.
    open boolean NOT NULL,
    -- `tokenizer`, `config` or `weights`.
    wanted text NOT NULL,
    holds text,
    verdict json,
    status text NOT NULL DEFAULT 'working',
    error text,
    -- The job's lease.
    token text,
    lease_until timestamptz NOT NULL DEFAULT '-infinity',
    attempts integer NOT NULL DEFAULT 0,
    progress json,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project, name, commit)
);
CREATE INDEX ON models (project, number);
CREATE INDEX ON models (name, commit);
CREATE INDEX ON models (number) WHERE status = 'working';

-- What a branch or a tag stands for in a project, until it is fetched again.
CREATE TABLE revisions (
    project text NOT NULL,
    name text NOT NULL,
    revision text NOT NULL,
    model text NOT NULL REFERENCES models ON DELETE CASCADE,
    PRIMARY KEY (project, name, revision)
);
CREATE INDEX ON revisions (model);

CREATE TABLE files (
    model text NOT NULL REFERENCES models ON DELETE CASCADE,
    path text NOT NULL,
    blob text NOT NULL,
    bytes bigint NOT NULL,
    hash text NOT NULL,
    PRIMARY KEY (model, path)
);
CREATE INDEX ON files (blob);

-- A model stays for as long as an experiment that has read it does.
CREATE TABLE pins (
    model text NOT NULL REFERENCES models,
    holder text NOT NULL,
    PRIMARY KEY (model, holder)
);
CREATE INDEX ON pins (holder);

CREATE TABLE publications (
    id text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY,
    project text NOT NULL,
    artifact text NOT NULL,
    experiment text,
    repository text,
    private boolean NOT NULL,
    secret text NOT NULL,
    published json,
    status text NOT NULL DEFAULT 'working',
    error text,
    token text,
    lease_until timestamptz NOT NULL DEFAULT '-infinity',
    attempts integer NOT NULL DEFAULT 0,
    progress json,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON publications (project, number);
CREATE INDEX ON publications (number) WHERE status = 'working';
