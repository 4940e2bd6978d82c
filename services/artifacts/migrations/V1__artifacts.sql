CREATE TABLE artifacts (
    id text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY,
    project text NOT NULL,
    name text NOT NULL,
    -- Equal for requests that would give the same artifact.
    fingerprint text NOT NULL,
    request json NOT NULL,
    experiment text,
    inputs json NOT NULL,
    status text NOT NULL DEFAULT 'working',
    error text,
    -- The job's lease.
    token text,
    lease_until timestamptz NOT NULL DEFAULT '-infinity',
    attempts integer NOT NULL DEFAULT 0,
    progress json,
    -- One blob has every file, as it is or within a zip archive.
    blob text,
    hash text,
    outcome json,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON artifacts (project, number);
CREATE INDEX ON artifacts (project, experiment, number);
CREATE INDEX ON artifacts (project, hash);
CREATE UNIQUE INDEX ON artifacts (project, fingerprint) WHERE status IN ('working', 'ready');
CREATE INDEX ON artifacts (number) WHERE status = 'working';
