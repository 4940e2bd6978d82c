CREATE TABLE datasets (
    id text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY,
    project text NOT NULL,
    name text NOT NULL,
    blob text NOT NULL,
    bytes bigint NOT NULL,
    hash text NOT NULL,
    encoding text,
    error text,
    rows bigint,
    columns json NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON datasets (project, number);
CREATE INDEX ON datasets (project, hash);

-- A dataset stays for as long as something holds it.
CREATE TABLE pins (
    dataset text NOT NULL REFERENCES datasets,
    holder text NOT NULL,
    PRIMARY KEY (dataset, holder)
);
CREATE INDEX ON pins (holder);
