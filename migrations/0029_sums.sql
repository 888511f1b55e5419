-- Sums for each cluster and each namespace, so that a fleet's totals need not read every container.
--
-- A statement that changes a summed table appends the difference that it has made to a table of changes, which waits for
-- no lock. A loop moves the changes into the sums. A view adds the two together, and so is exact in every snapshot,
-- however far behind the loop is.
--
-- Every amount is a whole number, or a whole number of a binary fraction. A float8 adds and subtracts up to 2^53 of those
-- without rounding, so a sum does not drift.

-- For a topic such as `advice`, this makes:
--
--   * `advice_amounts`, a view of `amounts_query` over the source table, for which %I stands in the query;
--   * `advice_changes`, with the `keys` and the `amounts`, and the triggers that fill it;
--   * for each of the `tiers`, such as `by_cluster`, the table `advice_sums_by_cluster` and the view `advice_by_cluster`;
--   * the function `merge_advice_changes()`.
--
-- The first amount counts rows. In a tier's view, a key may have several rows, and they add up to nothing if it has gone.
CREATE PROCEDURE keep_sums(topic text, source text, amounts_query text, keys text, amounts text[], tiers jsonb)
LANGUAGE plpgsql AS $procedure$
DECLARE
    changes     text := topic || '_changes';
    columns     text := array_to_string(amounts, ', ');
    sums        text := (SELECT string_agg(format('sum(%1$I::float8) AS %1$I', a), ', ') FROM unnest(amounts) a);
    negatives   text := (SELECT string_agg(format('-%1$I AS %1$I', a), ', ') FROM unnest(amounts) a);
    is_a_change text := (SELECT string_agg(format('sum(%I::float8) <> 0', a), ' OR ') FROM unnest(amounts) a);
    additions   text := (SELECT string_agg(format('%1$I = s.%1$I + excluded.%1$I', a), ', ') FROM unnest(amounts) a);
    added       text := format('SELECT %s, %s FROM (%s) r', keys, columns, format(amounts_query, 'new_rows'));
    removed     text := format('SELECT %s, %s FROM (%s) r', keys, negatives, format(amounts_query, 'old_rows'));
    append      text := format('INSERT INTO %I SELECT %s, %s FROM (%%s) r GROUP BY %2$s HAVING %4$s',
                               changes, keys, sums, is_a_change);
    merges      text := '';
    tier        record;
BEGIN
    EXECUTE format('CREATE VIEW %I AS %s', topic || '_amounts', format(amounts_query, source));
    EXECUTE format('CREATE TABLE %I AS SELECT %s, %s FROM %I GROUP BY %2$s WITH NO DATA', changes, keys, sums, topic || '_amounts');

    -- Most statements change no row, and a look at that is cheaper than the INSERT.
    EXECUTE format($function$
        CREATE FUNCTION %I() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            CASE TG_OP
                WHEN 'INSERT' THEN IF EXISTS (SELECT FROM new_rows) THEN %s; END IF;
                WHEN 'UPDATE' THEN IF EXISTS (SELECT FROM new_rows) THEN %s; END IF;
                WHEN 'DELETE' THEN IF EXISTS (SELECT FROM old_rows) THEN %s; END IF;
            END CASE;
            RETURN NULL;
        END $$
    $function$, 'note_' || changes, format(append, added), format(append, added || ' UNION ALL ' || removed), format(append, removed));
    EXECUTE format($triggers$
        CREATE TRIGGER %1$s_inserted AFTER INSERT ON %2$I REFERENCING NEW TABLE AS new_rows EXECUTE FUNCTION %3$I();
        CREATE TRIGGER %1$s_updated AFTER UPDATE ON %2$I REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows EXECUTE FUNCTION %3$I();
        CREATE TRIGGER %1$s_deleted AFTER DELETE ON %2$I REFERENCING OLD TABLE AS old_rows EXECUTE FUNCTION %3$I()
    $triggers$, topic, source, 'note_' || changes);

    FOR tier IN SELECT topic || '_sums_' || key AS stored, topic || '_' || key AS whole, value AS keys FROM jsonb_each_text(tiers) LOOP
        EXECUTE format('CREATE TABLE %I WITH (fillfactor = 80) AS SELECT %s, %s FROM %I GROUP BY %2$s',
                       tier.stored, tier.keys, sums, topic || '_amounts');
        EXECUTE format('CREATE UNIQUE INDEX ON %I (%s) NULLS NOT DISTINCT', tier.stored, tier.keys);
        EXECUTE format('CREATE VIEW %I AS TABLE %I UNION ALL SELECT %s, %s FROM %I', tier.whole, tier.stored, tier.keys, columns, changes);
        merges := merges || format($merge$
            WITH merged AS (
                INSERT INTO %1$I AS s SELECT %2$s, %3$s FROM unnest(taken) GROUP BY %2$s
                ON CONFLICT (%2$s) DO UPDATE SET %4$s RETURNING ctid, %5$I
            )
            SELECT array_agg(ctid) INTO emptied FROM merged WHERE %5$I = 0;
            DELETE FROM %1$I WHERE ctid = ANY(emptied);
        $merge$, tier.stored, tier.keys, sums, additions, amounts[1]);
    END LOOP;

    -- It takes all the changes at once. A key that then has no rows therefore has no other amounts either.
    EXECUTE format($function$
        CREATE FUNCTION %I() RETURNS void LANGUAGE plpgsql AS $$
        DECLARE
            taken   %2$I[];
            emptied tid[];
        BEGIN
            WITH gone AS (DELETE FROM %2$I c RETURNING c) SELECT array_agg(c) INTO taken FROM gone;
            IF taken IS NULL THEN RETURN; END IF;
            %3$s
        END $$
    $function$, 'merge_' || changes, changes, merges);
END $procedure$;

CREATE FUNCTION summable(millicores float8) RETURNS float8 LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN round(millicores * 1024) / 1024;

-- The only label that the sums keep is `team`. All labels together would set nearly every workload apart.

-- Advice. With its series' key, a recommendation can be summed and searched without that far larger table.

ALTER TABLE recommendations ADD namespace text COLLATE "C", ADD workload text COLLATE "C", ADD cluster_id integer;
UPDATE recommendations SET (namespace, workload, cluster_id) = (s.namespace, s.workload, s.cluster_id)
FROM series s WHERE s.id = series_id;
ALTER TABLE recommendations ALTER namespace SET NOT NULL, ALTER workload SET NOT NULL, ALTER cluster_id SET NOT NULL;
CREATE INDEX ON recommendations (cluster_id, namespace);

CALL keep_sums(
    'advice', 'recommendations',
    $$SELECT series_id, cluster_id, namespace, workload, labels, (labels ->> 'team') COLLATE "C" AS team, 1::float8 AS containers,
             summable(cpu_reserved) AS cpu_reserved, round(memory_reserved) AS memory_reserved,
             summable(cpu_saved) AS cpu_saved, round(memory_saved) AS memory_saved,
             summable(cpu_saved_with_autoscaler) AS cpu_saved_with_autoscaler,
             CASE WHEN is_confident THEN 0 ELSE summable(cpu_saved) END AS uncertain_cpu_saved,
             CASE WHEN is_confident THEN 0 ELSE round(memory_saved) END AS uncertain_memory_saved
      FROM %I$$,
    'cluster_id, namespace, team',
    '{containers, cpu_reserved, memory_reserved, cpu_saved, memory_saved, cpu_saved_with_autoscaler, uncertain_cpu_saved,
      uncertain_memory_saved}',
    '{"by_namespace": "cluster_id, namespace, team", "by_cluster": "cluster_id"}'
);

-- What containers use now. A sum can follow only one table, so a series repeats what matters of its recommendation.

ALTER TABLE series
    -- It has a recommendation, and that has replicas.
    ADD is_running boolean NOT NULL DEFAULT false,
    ADD team text COLLATE "C",
    -- For retention. It changes only once a day, so the other updates leave its index alone.
    ADD last_day bigint GENERATED ALWAYS AS (greatest(last_sample, last_kill) / 86400) STORED;
UPDATE series SET is_running = true, team = labels ->> 'team' FROM recommendations WHERE series_id = id AND replicas > 0;

-- The plan is kept, and may have been made while the table was small.
CREATE FUNCTION note_running_series() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    IF EXISTS (SELECT FROM changed) THEN
        UPDATE series s SET is_running = r.is_running, team = r.team
        FROM (SELECT series_id, TG_OP <> 'DELETE' AND replicas > 0 AS is_running, labels ->> 'team' AS team FROM changed) r
        WHERE id = series_id AND (s.is_running, s.team) IS DISTINCT FROM (r.is_running, r.team);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER series_inserted AFTER INSERT ON recommendations REFERENCING NEW TABLE AS changed EXECUTE FUNCTION note_running_series();
CREATE TRIGGER series_updated AFTER UPDATE ON recommendations REFERENCING NEW TABLE AS changed EXECUTE FUNCTION note_running_series();
CREATE TRIGGER series_deleted AFTER DELETE ON recommendations REFERENCING OLD TABLE AS changed EXECUTE FUNCTION note_running_series();

-- `slot` numbers the five minutes that have the newest sample. A reader leaves out those that are too old.
CALL keep_sums(
    'use', 'series',
    $$SELECT id AS series_id, cluster_id, namespace, team, last_sample / 300 AS slot, 1::float8 AS containers,
             coalesce(last_cpu, 0)::float8 AS cpu_used, coalesce(last_memory, 0)::float8 AS memory_used
      FROM %I WHERE is_running AND last_sample IS NOT NULL$$,
    'cluster_id, namespace, team, slot',
    '{containers, cpu_used, memory_used}',
    '{"by_namespace": "cluster_id, namespace, team, slot", "by_cluster": "cluster_id, slot"}'
);

-- Findings.

CALL keep_sums(
    'finding', 'findings',
    $$SELECT cluster_id, namespace, kind, name, series_id, finding_type, check_name, labels,
             (labels ->> 'team') COLLATE "C" AS team,
             1::float8 AS findings, data_bytes::float8, storage_bytes::float8, is_load_balancer::integer::float8 AS load_balancers,
             summable(greatest(cpu_cores, 0) * 1000) AS millicores, round(greatest(memory_gib, 0) * 2 ^ 30) AS memory_bytes,
             summable(greatest(-cpu_cores, 0) * 1000) AS lacking_millicores,
             round(greatest(-memory_gib, 0) * 2 ^ 30) AS lacking_memory_bytes
      FROM %I$$,
    'cluster_id, namespace, team, finding_type, check_name',
    '{findings, data_bytes, storage_bytes, load_balancers, millicores, memory_bytes, lacking_millicores, lacking_memory_bytes}',
    '{"by_namespace": "cluster_id, namespace, team, finding_type, check_name", "by_cluster": "cluster_id, finding_type, check_name"}'
);

-- The present rates of savings. They are summed whether or not their cluster is in contact. An account never changes, and
-- outlives its rate. LIMIT makes PostgreSQL look each one up.

CALL keep_sums(
    'rate', 'saving_rates',
    $$SELECT cluster_id, namespace COLLATE "C" AS namespace, (labels ->> 'team') COLLATE "C" AS team, line, 1::float8 AS rates,
             summable(cpu) AS cpu, round(memory) AS memory, round(storage) AS storage
      FROM %I, LATERAL (SELECT namespace, labels, line FROM saving_accounts WHERE id = account_id LIMIT 1) a$$,
    'cluster_id, namespace, team, line',
    '{rates, cpu, memory, storage}',
    '{"by_namespace": "cluster_id, namespace, team, line", "by_cluster": "cluster_id, line"}'
);

-- How far each cluster's rates count. OFFSET makes PostgreSQL work that out once for a cluster, and not for each rate.
CREATE VIEW saving_clusters AS
SELECT id, name, least(present, saving_horizon(last_contact)) AS until,
       coalesce(saving_horizon(last_contact) > present, true) AS is_current
FROM clusters, (SELECT extract(epoch FROM now())::float8 AS present OFFSET 0) AS clock OFFSET 0;
ALTER FUNCTION saving_horizon PARALLEL SAFE;

-- Every span has an account. The joins are outer ones so that a query that needs nothing from it can leave it out.
CREATE OR REPLACE VIEW savings AS
SELECT a.cluster, a.namespace, a.workload, a.line, a.policy, a.labels, s.cpu, s.memory, s.storage, s.since, s.until,
       false AS is_current
FROM saving_spans s LEFT JOIN saving_accounts a ON a.id = s.account_id
UNION ALL
SELECT a.cluster, a.namespace, a.workload, a.line, a.policy, a.labels, r.cpu, r.memory, r.storage, r.since, c.until,
       c.is_current
FROM saving_rates r JOIN saving_clusters c ON c.id = r.cluster_id LEFT JOIN saving_accounts a ON a.id = r.account_id;

-- The overview's chart.

CALL keep_sums('action', 'action_counts', 'SELECT hour, lane, count FROM %I', 'hour, lane', '{count}', '{"by_hour": "hour, lane"}');

-- Each day's confirmed deletions. Split by cluster and by namespace at once, they would have about a row for each record.

-- Counting a long history would delay the hub, as indexing it would. Its earlier days are counted when they are read.
DO $$
BEGIN
    EXECUTE format('CREATE FUNCTION first_counted_day() RETURNS timestamptz LANGUAGE sql IMMUTABLE RETURN %L::timestamptz',
                   coalesce((SELECT date_trunc('day', now(), 'UTC') FROM actions OFFSET 50000 LIMIT 1), '-infinity'));
END $$;

CALL keep_sums(
    'cluster_deletion', 'actions',
    $$SELECT date_bin('1 day', at, 'epoch') AS day, cluster, 1 AS records, dry_run::integer AS dry_runs
      FROM %I WHERE lane = 1 AND confirmed AND at >= first_counted_day()$$,
    'day, cluster', '{records, dry_runs}', '{"by_day": "day, cluster"}'
);

CALL keep_sums(
    'namespace_deletion', 'actions',
    $$SELECT date_bin('1 day', at, 'epoch') AS day, namespace, labels ->> 'team' AS team, 1 AS records, dry_run::integer AS dry_runs
      FROM %I WHERE lane = 1 AND confirmed AND at >= first_counted_day()$$,
    'day, namespace, team', '{records, dry_runs}', '{"by_day": "day, namespace, team"}'
);

SELECT index_actions('(at) WHERE NOT confirmed');

DROP PROCEDURE keep_sums;

-- It has a row for each change that waits to be merged.
CREATE VIEW unmerged_changes AS
SELECT FROM advice_changes UNION ALL SELECT FROM use_changes UNION ALL SELECT FROM finding_changes
UNION ALL SELECT FROM rate_changes UNION ALL SELECT FROM action_changes
UNION ALL SELECT FROM cluster_deletion_changes UNION ALL SELECT FROM namespace_deletion_changes;

-- The overview reads only these statuses.
CREATE INDEX ON statuses (cluster_id) WHERE phase IN ('Error', 'Rejected', 'Conflict', 'Held');
-- The list of policies reads only these.
CREATE INDEX ON statuses (kind, namespace, name) WHERE local;

-- With these, retention reads only what is old enough to go.
CREATE INDEX ON series (last_day);
CREATE INDEX ON usage_blocks (day);
CREATE INDEX ON past_requests (at);
CREATE INDEX ON workloads (gone_at) WHERE gone_at IS NOT NULL;
