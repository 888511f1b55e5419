-- Sums for each namespace of each cluster, so that a fleet's totals need not read every container.
--
-- A change to a summed table only appends a mark to `stale_sums`, which waits for no lock. A loop takes the marks away
-- and sums those namespaces again, in one statement. Until then, the views named `*_totals` sum a marked namespace from
-- its rows. They are therefore exact in every snapshot, however far behind the loop is.

-- A namespace may be here many times. Neither a mark nor a sum has a foreign key, since that would take a lock.
CREATE TABLE stale_sums (
    -- Advice, Findings or Savings.
    topic      text NOT NULL,
    cluster_id integer NOT NULL,
    namespace  text COLLATE "C" NOT NULL
);

-- The only label that the sums keep is `team`. All labels together would set nearly every workload apart.
CREATE FUNCTION team_labels(team text) RETURNS jsonb LANGUAGE sql STABLE
RETURN CASE WHEN team IS NOT NULL THEN jsonb_build_object('team', team) END;

-- Advice.

-- Each container, with the columns of its sums. It counts as using something if it was sampled in the last hour.
CREATE VIEW advice_amounts AS
SELECT cluster_id, namespace, workload, labels, 1 AS containers, cpu_reserved, memory_reserved, cpu_saved, memory_saved,
       cpu_saved_with_autoscaler,
       CASE WHEN is_confident THEN 0 ELSE cpu_saved END AS uncertain_cpu_saved,
       CASE WHEN is_confident THEN 0 ELSE memory_saved END AS uncertain_memory_saved,
       CASE WHEN is_in_use THEN last_cpu::float8 END AS cpu_used,
       CASE WHEN is_in_use THEN last_memory::float8 END AS memory_used,
       CASE WHEN is_in_use THEN last_sample + 3600 END AS expires_at
FROM recommendations JOIN series ON series.id = series_id,
     LATERAL (SELECT replicas > 0 AND last_sample + 3600 > date_part('epoch', now())::bigint AS is_in_use) AS usage;

CREATE TABLE advice_sums (
    cluster_id                integer NOT NULL,
    containers                integer NOT NULL,
    cpu_reserved              float8 NOT NULL,
    memory_reserved           float8 NOT NULL,
    cpu_saved                 float8 NOT NULL,
    memory_saved              float8 NOT NULL,
    cpu_saved_with_autoscaler float8 NOT NULL,
    uncertain_cpu_saved       float8 NOT NULL,
    uncertain_memory_saved    float8 NOT NULL,
    cpu_used                  float8 NOT NULL,
    memory_used               float8 NOT NULL,
    -- The Unix second at which one of the samples becomes too old to count.
    expires_at                bigint,
    namespace                 text COLLATE "C" NOT NULL,
    labels                    jsonb,
    -- A line for each container with the text that a search looks at, so that a search can skip this namespace.
    names                     text COLLATE "C" NOT NULL
);
CREATE INDEX ON advice_sums (cluster_id, namespace);
CREATE INDEX ON advice_sums (expires_at);

CREATE FUNCTION sum_advice(integer, text) RETURNS SETOF advice_sums LANGUAGE sql STABLE AS $$
    SELECT $1, count(*)::integer, sum(cpu_reserved), sum(memory_reserved), sum(cpu_saved), sum(memory_saved),
           sum(cpu_saved_with_autoscaler), sum(uncertain_cpu_saved), sum(uncertain_memory_saved),
           coalesce(sum(cpu_used), 0), coalesce(sum(memory_used), 0), min(expires_at), $2, team_labels(labels ->> 'team'),
           string_agg(lower(namespace || '/' || split_part(workload, '/', 2)), E'\n')
    FROM advice_amounts WHERE cluster_id = $1 AND namespace = $2 GROUP BY labels ->> 'team'
$$;

-- The number of marks swings too fast for statistics. The planner cannot look into PL/pgSQL, and so goes by ROWS.
CREATE FUNCTION stale_namespaces(text) RETURNS TABLE (cluster_id integer, namespace text) LANGUAGE plpgsql STABLE ROWS 100 AS $$
BEGIN
    RETURN QUERY
    SELECT m.cluster_id, m.namespace FROM stale_sums m WHERE topic = $1
    UNION
    SELECT s.cluster_id, s.namespace FROM advice_sums s WHERE $1 = 'Advice' AND expires_at <= date_part('epoch', now())::bigint;
END $$;

CREATE VIEW advice_totals AS
SELECT * FROM advice_sums s
WHERE NOT EXISTS (SELECT FROM stale_namespaces('Advice') m WHERE (m.cluster_id, m.namespace) = (s.cluster_id, s.namespace))
UNION ALL
SELECT s.* FROM stale_namespaces('Advice') m, sum_advice(m.cluster_id, m.namespace) s;

-- Findings.

-- Each finding, with the columns of its sums.
CREATE VIEW finding_amounts AS
SELECT cluster_id, namespace, kind, name, finding_type, check_name, labels, 1 AS findings, data_bytes, storage_bytes,
       is_load_balancer::integer AS load_balancers,
       greatest(cpu_cores, 0) AS cpu_cores, greatest(memory_gib, 0) AS memory_gib,
       greatest(-cpu_cores, 0) AS lacking_cpu_cores, greatest(-memory_gib, 0) AS lacking_memory_gib
FROM findings;

CREATE TABLE finding_sums (
    cluster_id         integer NOT NULL,
    findings           integer NOT NULL,
    data_bytes         bigint NOT NULL,
    storage_bytes      bigint NOT NULL,
    cpu_cores          float8 NOT NULL,
    memory_gib         float8 NOT NULL,
    lacking_cpu_cores  float8 NOT NULL,
    lacking_memory_gib float8 NOT NULL,
    load_balancers     integer NOT NULL,
    namespace          text COLLATE "C" NOT NULL,
    finding_type       text COLLATE "C" NOT NULL,
    check_name         text COLLATE "C" NOT NULL,
    labels             jsonb,
    -- As in advice_sums.
    names              text COLLATE "C" NOT NULL
);
CREATE INDEX ON finding_sums (cluster_id, namespace);

-- A page token has a rank that comes from the cores and the GiB. As numerics, their sums do not depend on the rows' order.
CREATE FUNCTION sum_findings(integer, text) RETURNS SETOF finding_sums LANGUAGE sql STABLE AS $$
    SELECT $1, count(*)::integer, least(sum(data_bytes), 9e18)::bigint, least(sum(storage_bytes), 9e18)::bigint,
           sum(cpu_cores::numeric)::float8, sum(memory_gib::numeric)::float8, sum(lacking_cpu_cores), sum(lacking_memory_gib),
           sum(load_balancers)::integer, $2, finding_type, check_name, team_labels(labels ->> 'team'),
           string_agg(lower(namespace || '/' || name), E'\n')
    FROM finding_amounts WHERE cluster_id = $1 AND namespace = $2 GROUP BY finding_type, check_name, labels ->> 'team'
$$;

CREATE VIEW finding_totals AS
SELECT * FROM finding_sums s
WHERE NOT EXISTS (SELECT FROM stale_namespaces('Findings') m WHERE (m.cluster_id, m.namespace) = (s.cluster_id, s.namespace))
UNION ALL
SELECT s.* FROM stale_namespaces('Findings') m, sum_findings(m.cluster_id, m.namespace) s;

-- The present rates of savings. They are summed whether or not their cluster is in contact.

CREATE TABLE saving_sums (
    cluster_id integer NOT NULL,
    cpu        float8 NOT NULL,
    memory     float8 NOT NULL,
    storage    float8 NOT NULL,
    namespace  text COLLATE "C" NOT NULL,
    line       text NOT NULL,
    labels     jsonb
);
CREATE INDEX ON saving_sums (cluster_id, namespace);

-- The index on accounts has the default collation.
CREATE FUNCTION sum_savings(integer, text) RETURNS SETOF saving_sums LANGUAGE sql STABLE AS $$
    SELECT $1, sum(cpu), sum(memory), sum(storage), $2, line, team_labels(labels ->> 'team')
    FROM saving_accounts a JOIN saving_rates r ON r.account_id = a.id
    WHERE cluster = (SELECT name FROM clusters WHERE id = $1) COLLATE "default" AND namespace = $2 COLLATE "default"
    GROUP BY line, labels ->> 'team'
$$;

CREATE VIEW saving_totals AS
SELECT * FROM saving_sums s
WHERE NOT EXISTS (SELECT FROM stale_namespaces('Savings') m WHERE (m.cluster_id, m.namespace) = (s.cluster_id, s.namespace))
UNION ALL
SELECT s.* FROM stale_namespaces('Savings') m, sum_savings(m.cluster_id, m.namespace) s;

-- How far each cluster's rates count. OFFSET makes PostgreSQL work that out once for a cluster, and not for each rate.
CREATE VIEW saving_clusters AS
SELECT id, name, least(present, saving_horizon(last_contact)) AS until,
       coalesce(saving_horizon(last_contact) > present, true) AS is_current
FROM clusters, (SELECT micros(now())::float8 / 1000000 AS present OFFSET 0) AS clock OFFSET 0;

-- Every span has an account. The joins are outer ones so that a query that needs nothing from it can leave it out.
CREATE OR REPLACE VIEW savings AS
SELECT a.cluster, a.namespace, a.workload, a.line, a.policy, a.labels, s.cpu, s.memory, s.storage, s.since, s.until,
       false AS is_current
FROM saving_spans s LEFT JOIN saving_accounts a ON a.id = s.account_id
UNION ALL
SELECT a.cluster, a.namespace, a.workload, a.line, a.policy, a.labels, r.cpu, r.memory, r.storage, r.since, c.until,
       c.is_current
FROM saving_rates r JOIN saving_clusters c ON c.id = r.cluster_id LEFT JOIN saving_accounts a ON a.id = r.account_id;

-- The marks. No statement moves a row to another cluster or namespace.

CREATE FUNCTION mark_namespaces() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO stale_sums SELECT DISTINCT TG_ARGV[0], cluster_id, namespace FROM changed;
    RETURN NULL;
END $$;

-- If the series has gone too, its own trigger makes the mark.
CREATE FUNCTION mark_recommendations() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO stale_sums
    SELECT DISTINCT 'Advice', cluster_id, namespace FROM series WHERE id = ANY(ARRAY(SELECT series_id FROM changed));
    RETURN NULL;
END $$;

CREATE FUNCTION mark_saving_rates() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO stale_sums
    SELECT DISTINCT 'Savings', cluster_id, coalesce((SELECT namespace FROM saving_accounts WHERE id = account_id), '')
    FROM changed;
    RETURN NULL;
END $$;

DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('CREATE TRIGGER %I AFTER %s ON %I REFERENCING %s TABLE AS changed FOR EACH STATEMENT EXECUTE FUNCTION %s',
                      'mark_on_' || event, event, summed, version, marker)
        FROM (VALUES ('series', $call$mark_namespaces('Advice')$call$), ('recommendations', 'mark_recommendations()'),
                     ('findings', $call$mark_namespaces('Findings')$call$), ('saving_rates', 'mark_saving_rates()'))
             AS tables (summed, marker),
             (VALUES ('insert', 'NEW'), ('update', 'NEW'), ('delete', 'OLD')) AS events (event, version)
        -- A new series has no recommendation yet.
        WHERE (summed, event) <> ('series', 'insert')
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

INSERT INTO stale_sums SELECT DISTINCT 'Advice', cluster_id, namespace FROM series;
INSERT INTO stale_sums SELECT DISTINCT 'Findings', cluster_id, namespace FROM findings;
INSERT INTO stale_sums SELECT DISTINCT 'Savings', cluster_id, namespace FROM saving_rates JOIN saving_accounts ON id = account_id;

-- `action_counts` over all clusters. A change is appended, so that no cluster waits for another, and a loop merges the rows.
CREATE TABLE fleet_action_counts (
    hour  timestamptz NOT NULL,
    lane  smallint NOT NULL,
    count bigint NOT NULL
);

CREATE FUNCTION count_fleet_actions() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fleet_action_counts
    VALUES (coalesce(NEW.hour, OLD.hour), coalesce(NEW.lane, OLD.lane), coalesce(NEW.count, 0) - coalesce(OLD.count, 0));
    RETURN NULL;
END $$;

CREATE TRIGGER count_fleet_actions AFTER INSERT OR UPDATE OF count OR DELETE ON action_counts
FOR EACH ROW EXECUTE FUNCTION count_fleet_actions();

INSERT INTO fleet_action_counts SELECT hour, lane, sum(count) FROM action_counts GROUP BY 1, 2;

-- The overview reads only these statuses.
CREATE INDEX ON statuses (cluster_id) WHERE phase IN ('Error', 'Rejected', 'Conflict', 'Held');
