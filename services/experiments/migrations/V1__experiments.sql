CREATE SEQUENCE queue_order;

CREATE TABLE experiments (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL UNIQUE,
    project text NOT NULL,
    name text NOT NULL,
    tags text[] NOT NULL DEFAULT '{}',
    model text NOT NULL,
    -- The id, name, model and tags in lower case.
    search text NOT NULL,
    datasets text[] NOT NULL DEFAULT '{}',
    secret text,
    parent text,

    status text NOT NULL DEFAULT 'queued',
    -- The status that a running experiment has been told to come to.
    stop text,
    -- Why the last attempt ended badly.
    error text,
    priority integer NOT NULL DEFAULT 0,
    queued bigint NOT NULL DEFAULT nextval('queue_order'),
    not_before timestamptz NOT NULL DEFAULT now(),
    wants_device text NOT NULL DEFAULT 'auto',
    wants_worker text,
    wants_cores integer NOT NULL DEFAULT 1,
    wants_memory bigint NOT NULL DEFAULT 0,

    -- The attempt. Its token is set exactly while the status is `running`.
    token text UNIQUE,
    lease_until timestamptz,
    identity text,
    hardware text,
    worker text,
    device text,
    reported bigint NOT NULL DEFAULT 0,
    attempts integer NOT NULL DEFAULT 0,
    -- Attempts in a row that stored no newer checkpoint, this one included.
    fruitless integer NOT NULL DEFAULT 0,
    saved_step bigint NOT NULL DEFAULT 0,

    step bigint NOT NULL DEFAULT 0,
    steps bigint,
    step_seconds float8,
    loss float8,
    validation_loss float8,
    last_update bigint NOT NULL DEFAULT 0,
    summary json,
    created_at timestamptz NOT NULL DEFAULT now(),
    started_at timestamptz,
    finished_at timestamptz,
    CHECK ((status = 'running') = (token IS NOT NULL))
);
CREATE INDEX ON experiments (project, number);
CREATE INDEX ON experiments (project, status, number);
CREATE INDEX ON experiments (project, lower(name), number);
CREATE INDEX ON experiments (project, coalesce(loss, 1e308::float8), number);
CREATE INDEX ON experiments (project, coalesce(validation_loss, 1e308::float8), number);
CREATE INDEX ON experiments (priority DESC, queued) WHERE status = 'queued';
CREATE UNIQUE INDEX one_run_a_device ON experiments (hardware) WHERE status = 'running';

-- Apart, so that a search does not read them.
CREATE TABLE recipes (
    experiment bigint PRIMARY KEY REFERENCES experiments ON DELETE CASCADE,
    submitted json NOT NULL,
    resolved json NOT NULL
);

CREATE TABLE sweeps (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL UNIQUE,
    project text NOT NULL,
    name text NOT NULL,
    metric text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON sweeps (project, number);

CREATE TABLE sweep_runs (
    experiment bigint PRIMARY KEY REFERENCES experiments ON DELETE CASCADE,
    sweep bigint NOT NULL REFERENCES sweeps ON DELETE CASCADE,
    varied json NOT NULL
);
CREATE INDEX ON sweep_runs (sweep);

-- The live stream and the log. `number` rises in the order of commits.
CREATE TABLE updates (
    experiment bigint NOT NULL REFERENCES experiments ON DELETE CASCADE,
    number bigint NOT NULL,
    kind text NOT NULL,
    -- Set on those that a rewind takes back.
    step bigint,
    time timestamptz NOT NULL DEFAULT now(),
    data text NOT NULL,
    PRIMARY KEY (experiment, number)
);
CREATE INDEX ON updates (experiment, number) WHERE kind <> 'step';
CREATE INDEX ON updates (experiment, step) WHERE kind = 'evaluated';

-- A metric's points for 256 steps, with their extremes, which are all that a wide chart reads.
CREATE TABLE metrics (
    experiment bigint NOT NULL REFERENCES experiments ON DELETE CASCADE,
    name text NOT NULL,
    block bigint NOT NULL,
    count bigint NOT NULL,
    low_step bigint NOT NULL,
    low float8 NOT NULL,
    high_step bigint NOT NULL,
    high float8 NOT NULL,
    steps bigint[] NOT NULL,
    points float8[] NOT NULL,
    PRIMARY KEY (experiment, name, block)
);
ALTER TABLE metrics ALTER steps SET STORAGE EXTERNAL, ALTER points SET STORAGE EXTERNAL;

-- The run folder. Experiments may share a blob.
CREATE TABLE files (
    experiment bigint NOT NULL REFERENCES experiments ON DELETE CASCADE,
    path text NOT NULL,
    blob text NOT NULL,
    bytes bigint NOT NULL,
    hash text NOT NULL,
    PRIMARY KEY (experiment, path)
);
CREATE INDEX ON files (blob);

CREATE TABLE secrets (
    project text NOT NULL,
    name text NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    sealed bytea NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project, name)
);

-- These two are told anew every few seconds, so a crash may empty them.
CREATE UNLOGGED TABLE devices (
    identity text NOT NULL,
    name text NOT NULL,
    hardware text NOT NULL,
    worker text NOT NULL,
    model text NOT NULL,
    memory_bytes bigint NOT NULL,
    cores integer NOT NULL,
    labels text[] NOT NULL,
    has_bf16 boolean NOT NULL,
    locked boolean NOT NULL,
    seen timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (identity, name)
);

CREATE UNLOGGED TABLE pulse (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    latest timestamptz NOT NULL DEFAULT now(),
    steady_since timestamptz NOT NULL DEFAULT now()
);
