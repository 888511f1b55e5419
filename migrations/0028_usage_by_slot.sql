-- The upload is of slots that have ended, so nothing more will come to compact it with.
ALTER TABLE usage_batches ADD ends_slots boolean NOT NULL DEFAULT false;
-- The start of the slot of its oldest sample, in Unix seconds. It says which other uploads may go first.
ALTER TABLE usage_batches ADD first_slot bigint NOT NULL DEFAULT 0;
-- A pass takes about as long as it has series.
ALTER TABLE usage_batches ADD series_count integer NOT NULL DEFAULT 0;
-- An upload is deleted within minutes, so compressing it would only cost processor time.
ALTER TABLE usage_batches ALTER body SET STORAGE EXTERNAL;

-- Every series is updated once in five minutes. With room in its page for the new version, that touches no index and
-- needs no vacuum. A checkpoint hardly compresses, and is cheaper to update in the row than in the TOAST table.
ALTER TABLE series SET (fillfactor = 50, toast_tuple_target = 4000);

-- Blocks and detail are packed already.
ALTER TABLE usage_blocks SET (toast_tuple_target = 4000);
ALTER TABLE usage_details SET (toast_tuple_target = 4000);

-- The Unix second at which a start-up need falls, however many samples come. `ages_at` is never later.
ALTER TABLE workloads ADD startup_falls_at bigint;
-- A list of names. If it is not null, the advice depends on no other nodes than these.
ALTER TABLE workloads ADD decisive_nodes jsonb;
