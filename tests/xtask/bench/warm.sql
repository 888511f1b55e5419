-- Gives every container of every cluster the recommender, of the one that is like it, and the blocks that new samples can reach.
CREATE TEMPORARY TABLE models AS TABLE series;

INSERT INTO series (cluster_id, namespace, workload, container, last_sample, last_cpu, last_memory, state, open_slots)
SELECT c.id, 'team-' || n % 10, 'Deployment/app-' || n, container, last_sample, last_cpu, last_memory, state, open_slots
FROM clusters AS c, generate_series(0, {containers} - 1) AS n JOIN models ON workload = 'Deployment/app-' || n % {patterns}
ORDER BY c.id, n ON CONFLICT DO NOTHING;

INSERT INTO usage_blocks
SELECT s.id, day, body FROM series AS s JOIN models AS m ON m.workload = 'Deployment/app-' || substr(s.workload, 16)::integer % {patterns}
JOIN usage_blocks ON series_id = m.id WHERE day >= (m.last_sample - 7200) / 86400 ORDER BY day, s.id ON CONFLICT DO NOTHING;

-- The cluster that is already there reconnects, and must then be advised from these copies.
UPDATE workloads SET advised_by = NULL;

ANALYZE;
