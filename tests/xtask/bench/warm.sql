-- Gives every container of every cluster the recommender, of the one that is like it, and the blocks that new samples can reach.
CREATE TEMPORARY TABLE models AS TABLE series;

INSERT INTO series (cluster_id, namespace, workload, container, last_sample, last_cpu, last_memory, state, open_slots)
SELECT c.id, 'team-' || n % 10, 'Deployment/app-' || n, container, last_sample, last_cpu, last_memory, state, open_slots
FROM clusters AS c, generate_series(0, {containers} - 1) AS n JOIN models ON workload = 'Deployment/app-' || n % {patterns}
ORDER BY c.id, n ON CONFLICT DO NOTHING;

-- Checking a million foreign keys, or sorting the blocks with their bodies, would take minutes.
CREATE TEMPORARY TABLE model_blocks AS
SELECT substr(workload, 16)::integer AS pattern, day, body FROM models JOIN usage_blocks ON series_id = id
WHERE day >= (last_sample - 7200) / 86400;
CREATE INDEX ON model_blocks (pattern, day);

SET session_replication_role = replica;
INSERT INTO usage_blocks
SELECT id, day, (SELECT body FROM model_blocks AS b WHERE b.pattern = copies.pattern AND b.day = copies.day)
FROM (
    SELECT id, pattern, day FROM series JOIN model_blocks ON pattern = substr(workload, 16)::integer % {patterns}
    WHERE id NOT IN (SELECT id FROM models) ORDER BY day, id
) AS copies;
RESET session_replication_role;

-- The cluster that is already there reconnects, and must then be advised from these copies.
UPDATE workloads SET advised_by = NULL;

ANALYZE;
