CREATE TABLE datasets (
    id text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY,
    project text NOT NULL,
    name text NOT NULL,
    status text NOT NULL DEFAULT 'importing',
    error text,
    origin text,
    -- Equal for requests that are known beforehand to give the same dataset.
    fingerprint text,
    -- What to fetch, until it has arrived.
    request json,
    files json NOT NULL,
    bytes bigint NOT NULL,
    hash text,
    -- The import's lease.
    token text,
    lease_until timestamptz NOT NULL DEFAULT '-infinity',
    attempts integer NOT NULL DEFAULT 0,
    progress json,
    -- What the import found: in short, in full, the bad rows, and where each page of rows is stored.
    outline json,
    insight json,
    bad_rows json,
    pages json,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON datasets (project, number);
CREATE INDEX ON datasets (project, hash);
CREATE INDEX ON datasets (project, fingerprint);
CREATE INDEX ON datasets (number) WHERE status = 'importing';

-- A project stores each content once, for as long as a dataset uses it.
CREATE TABLE contents (
    project text NOT NULL,
    hash text NOT NULL,
    blob text NOT NULL,
    PRIMARY KEY (project, hash)
);

CREATE TABLE uses (
    dataset text NOT NULL REFERENCES datasets,
    project text NOT NULL,
    hash text NOT NULL,
    PRIMARY KEY (dataset, hash),
    FOREIGN KEY (project, hash) REFERENCES contents
);
CREATE INDEX ON uses (project, hash);

-- A dataset stays for as long as something holds it.
CREATE TABLE pins (
    dataset text NOT NULL REFERENCES datasets,
    holder text NOT NULL,
    PRIMARY KEY (dataset, holder)
);
CREATE INDEX ON pins (holder);
