-- Tells every replica, at the commit, that a cluster's advice streams must read the database again.
-- PostgreSQL sends each id once for a transaction.
CREATE FUNCTION wake_advice_of_workload() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('advice', NEW.cluster_id::text);
    RETURN NULL;
END $$;

CREATE TRIGGER advice_changed AFTER UPDATE OF serial ON workloads
FOR EACH ROW WHEN (OLD.serial <> NEW.serial) EXECUTE FUNCTION wake_advice_of_workload();

-- The streams of a cluster that is removed, or has a new key, read the database too, and are then refused.
CREATE FUNCTION wake_advice_of_cluster() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('advice', OLD.id::text);
    RETURN NULL;
END $$;

CREATE TRIGGER key_revoked AFTER DELETE OR UPDATE OF key_hash ON clusters
FOR EACH ROW EXECUTE FUNCTION wake_advice_of_cluster();

-- The labels that a transaction has given to clusters. It moves them to the clusters' rows as it commits, so no other
-- transaction ever sees a row here. Until then the clusters' rows stay unlocked, and a halt need not wait.
CREATE UNLOGGED TABLE pending_labels (
    cluster_id     integer PRIMARY KEY,
    labels         jsonb NOT NULL,
    -- Whether the same transaction registered the cluster.
    is_new_cluster boolean NOT NULL
);

-- A halt or a policy updates every row at once. With room on its page, a row's new version needs no index entries.
ALTER TABLE clusters SET (fillfactor = 45);

-- A session that has sent a cluster's previous generation reads only the assignments of the policies that have changed.
ALTER TABLE generations
    -- The number of the cluster's previous generation.
    ADD follows bigint,
    -- The id of every policy whose assignment may differ from that generation's. Null if any may.
    ADD changed_policies integer[];

-- A new revision updates one assignment of every cluster, and those rows share their pages.
ALTER TABLE assignments SET (fillfactor = 45);

-- The planner took few clusters to be connected, and so chose joins whose cost is quadratic. It has no statistics for the
-- result of a function, and assumes that nearly every row passes.
CREATE OR REPLACE VIEW connected_clusters AS
SELECT id FROM clusters
WHERE array_position(ARRAY(
    SELECT objid::integer FROM pg_locks
    WHERE locktype = 'advisory' AND classid = 21331 AND objsubid = 2 AND granted
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
), session_replica) IS NOT NULL;
