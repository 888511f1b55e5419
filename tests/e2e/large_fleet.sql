-- Grows a fleet of one into 2,000 clusters with its policies, 100,000 containers, 100,000 findings, and a million
-- deletions over 23 days.
INSERT INTO clusters (name, labels, key_hash, agent_version, last_contact)
SELECT 'cluster-' || n, jsonb_build_object('env', CASE WHEN n % 2 = 0 THEN 'prod' ELSE 'dev' END), sha256(n::text::bytea), '0.1.0', now()
FROM generate_series(2, 2000) AS n;

INSERT INTO assignments
SELECT c.id, policy_id, revision_id, 0, 0 FROM assignments, clusters AS c WHERE c.name <> 'east';

INSERT INTO statuses
SELECT c.id, local, kind, namespace, s.name, revision_id, phase, message, matched, pending, due, harm
FROM statuses AS s, clusters AS c WHERE c.name <> 'east';

INSERT INTO series (cluster_id, namespace, workload, container, last_sample, last_cpu, last_memory)
SELECT c.id, 'team-' || n, workload, container, last_sample, last_cpu, last_memory
FROM series, clusters AS c, generate_series(1, 50) AS n WHERE c.name <> 'east' OR n > 1;

INSERT INTO recommendations
SELECT id, cpu_reserved, memory_reserved, cpu_saved * random(), memory_saved * random(), is_confident, body, replicas, NULL, 0,
       s.namespace, s.workload, s.cluster_id
FROM recommendations, series AS s WHERE id <> series_id;

DELETE FROM findings;
INSERT INTO findings
SELECT id, 'team-' || n, 'PersistentVolumeClaim', 'scratch', '', 'Unreferenced', 'unreferenced-claims', NULL, 0, id::bigint * n << 20,
       false, 0, 0, jsonb_build_object('team', 'team-' || n), '{"reason": "nothing in the cluster names or selects it"}'
FROM clusters, generate_series(1, 50) AS n;

SELECT add_day('actions', (now() AT TIME ZONE 'UTC')::date - n) FROM generate_series(0, 24) AS n;

-- Building an index in one go is much cheaper than adding a million rows to it.
CREATE TEMPORARY TABLE rebuilt AS
SELECT indexrelid::regclass::text AS name, replace(pg_get_indexdef(indexrelid), ' ON ONLY ', ' ON ') AS definition
FROM pg_index WHERE indrelid = 'actions'::regclass AND NOT indisprimary;
SELECT 'DROP INDEX ' || name FROM rebuilt \gexec

INSERT INTO actions (id, cluster, lane, at, ended_at, confirmed, dry_run, policy_kind, policy, policy_revision, author, reason,
                     api_version, kind, namespace, name, uid)
SELECT gen_random_uuid(), 'cluster-' || n % 1999 + 1 + (n % 1999 = 0)::integer, 1, now() - n * interval '2 seconds', now(), true, false,
       'GarbageCollectionPolicy', 'default/policy-' || n % 50, 1, 'admin', 'it was created over a second ago', 'batch/v1', 'Job',
       'team-' || n % 50, 'job-' || n, n::text
FROM generate_series(1, 1000000) AS n;

SELECT definition FROM rebuilt \gexec

INSERT INTO action_counts SELECT date_trunc('hour', at, 'UTC'), cluster, lane, count(*) FROM actions GROUP BY 1, 2, 3;

VACUUM ANALYZE;
