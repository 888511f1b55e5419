//! Moves a cluster's usage into day blocks and through its recommenders. Each pass is one transaction.
//!
//! Uploads take one of three ways, so that the urgent ones do not wait for the whole fleet's slots. Those that call for a
//! raise skip the queue. Those that end slots are most of the work, and are taken by a loop of their own. The others may
//! overtake them. Nothing overtakes an upload by so much that its samples would then be late.

#[cfg(test)]
mod replica_tests;
#[cfg(test)]
mod slot_tests;
mod slots;
mod startups;
mod store;
#[cfg(test)]
mod tests;
mod uploads;

use std::{collections::BTreeSet, time::Duration};

use prost::Message;
use shipshape_core::usage::{PodSample, Recommender, SLOT_SECONDS};
use shipshape_proto::v1::UsageRequest;
use slots::Arrival;
use store::{SlotKey, Store};
use uploads::Uploads;

use super::{
    Service, advice,
    series::{self, Series},
};
use crate::db::{self, PgConnection, compaction::Portion, inventory::WorkloadKey, series::SeriesKey};

/// An upload has about 512 KiB, so this bounds the memory of a pass. It is also the most that one cluster's turn takes.
const BATCHES_IN_A_PASS: i64 = 16;

/// A raise waits for its cluster's lock, and so for the end of a pass. A full upload of live samples has about this many.
const SERIES_IN_A_PASS: i64 = 2000;

/// A refold reads a series' whole history, and an agent that reads the past again may change every series in every
/// pass. The series that are over this number wait for a later pass, and take new samples meanwhile.
///
/// After an upgrade, a pass also rebuilds at most this many of the old checkpoints for which it has samples.
const REFOLDS_IN_A_PASS: i64 = 100;

/// This many clusters at a time get a pass for their refolds alone, so that those need not wait for the next slot.
const CLUSTERS_TO_REFOLD: i64 = 10;

/// Which of a cluster's usage waits to be compacted.
#[derive(Clone, Copy)]
pub enum Backlog {
    /// Any upload but those of slots that have just ended, or a series to refold.
    Any,
    /// Enough such uploads to fill a pass, as in a backfill.
    FullPass,
    /// Slots that have ended.
    EndedSlots,
}

impl Backlog {
    /// See [`Portion::leaves_ended_after`]. The recommender would not accept an earlier slot after the present one.
    fn leaves_ended_after(self, now: i64) -> i64 {
        match self {
            Self::Any | Self::FullPass => now - SLOT_SECONDS - Recommender::OPEN_SECONDS,
            Self::EndedSlots => i64::MAX,
        }
    }
}

impl Service {
    /// The ids of the clusters that have this backlog. The one that has waited longest is first.
    pub async fn clusters_with_waiting_usage(&self, backlog: Backlog) -> sqlx::Result<Vec<i32>> {
        let leaves_ended_after = backlog.leaves_ended_after(jiff::Timestamp::now().as_second());
        let with_batches = |least| db::compaction::clusters_with_batches(&self.pool, least, leaves_ended_after);
        match backlog {
            Backlog::Any => {
                let mut cluster_ids = with_batches(1).await?;
                let mut to_refold = db::compaction::clusters_with_refolds(&self.pool, CLUSTERS_TO_REFOLD).await?;
                to_refold.retain(|cluster_id| !cluster_ids.contains(cluster_id));
                cluster_ids.extend(to_refold);
                Ok(cluster_ids)
            }
            Backlog::FullPass => with_batches(BATCHES_IN_A_PASS).await,
            Backlog::EndedSlots => db::compaction::clusters_with_ended_slots(&self.pool).await,
        }
    }

    /// Gives a cluster one turn, and returns how many samples it took. It does nothing if the cluster's lock is taken.
    pub async fn compact_backlog(
        &self,
        cluster_id: i32,
        backlog: Backlog,
        now: i64,
        retention: Duration,
    ) -> sqlx::Result<u64> {
        let mut tx = self.pool.begin_upkeep().await?;
        if !db::series::try_lock_cluster_for_compaction(&mut *tx, cluster_id).await? {
            return Ok(0);
        }
        let mut portion = Portion {
            most_batches: BATCHES_IN_A_PASS,
            enough_series: SERIES_IN_A_PASS,
            leaves_ended_after: backlog.leaves_ended_after(now),
        };
        let mut sample_count = 0;
        loop {
            let mut uploads = Uploads::new(now, retention);
            let mut has_more = false;
            for batch in db::compaction::take_batches(&mut *tx, cluster_id, portion).await? {
                uploads.add(&db::stored(UsageRequest::decode(batch.body.as_slice()))?);
                portion.most_batches -= 1;
                has_more = batch.has_more;
            }
            sample_count += uploads.samples().count() as u64;
            let mut changed_workloads = store_samples(&mut tx, cluster_id, &mut uploads).await?;
            changed_workloads.extend(refold_some(&mut tx, cluster_id).await?);
            changed_workloads.extend(startups::store(&mut tx, cluster_id, &uploads.startups, now).await?);
            advice::renew(&mut tx, cluster_id, changed_workloads).await?;
            tx.commit().await?;
            if !has_more {
                return Ok(sample_count);
            }
            tx = self.pool.begin_upkeep().await?;
            db::series::lock_cluster_for_compaction(&mut *tx, cluster_id).await?;
        }
    }

    /// One turn that takes uploads of every kind.
    #[cfg(test)]
    pub async fn compact(&self, cluster_id: i32, now: i64, retention: Duration) -> sqlx::Result<u64> {
        self.compact_backlog(cluster_id, Backlog::EndedSlots, now, retention).await
    }

    /// Compacts an upload ahead of the queue, and returns how many samples it took. Returns `None`, and stores nothing, if
    /// the upload must wait its turn.
    pub async fn compact_at_once(
        &self,
        cluster_id: i32,
        batch: &UsageRequest,
        now: i64,
        retention: Duration,
    ) -> sqlx::Result<Option<u64>> {
        let mut uploads = Uploads::new(now, retention);
        uploads.add(batch);
        let sample_count = uploads.samples().count() as u64;
        let newest_slot = uploads.samples().map(PodSample::slot_start).max();
        let has_only_samples = batch.startups.is_empty() && batch.complete_until.is_none();
        let Some(newest_slot) = newest_slot.filter(|_| has_only_samples) else { return Ok(None) };

        let mut tx = self.pool.begin().await?;
        if db::compaction::has_batch_before(&mut *tx, cluster_id, newest_slot - Recommender::OPEN_SECONDS).await? {
            return Ok(None);
        }
        db::series::lock_cluster_soon(&mut *tx, cluster_id).await?;
        let changed_workloads = store_samples(&mut tx, cluster_id, &mut uploads).await?;
        advice::renew(&mut tx, cluster_id, changed_workloads).await?;
        tx.commit().await?;
        Ok(Some(sample_count))
    }
}

/// Takes the samples out of `uploads`. Returns the workloads whose advice may have changed.
async fn store_samples(
    tx: &mut PgConnection,
    cluster_id: i32,
    uploads: &mut Uploads,
) -> sqlx::Result<BTreeSet<WorkloadKey>> {
    if uploads.by_series.is_empty() {
        return Ok(BTreeSet::new());
    }
    let rows = series::find_or_create(tx, cluster_id, &uploads.by_series).await?;
    let mut loaded = Series::open_rebuilding_at_most(tx, rows, REFOLDS_IN_A_PASS as usize).await?;
    let mut arrivals = vec![];
    for series in &mut loaded {
        let uploaded = uploads.by_series.remove(&series.key()).unwrap_or_default();
        arrivals.push(Arrival::new(series, uploaded));
    }
    let slots: Vec<SlotKey> = arrivals.iter().flat_map(Arrival::slots_to_store).collect();
    let mut store = Store::load(tx, &slots).await?;

    let mut changed_workloads = BTreeSet::new();
    let mut to_refold = vec![];
    for mut arrival in arrivals {
        let history_before = arrival.series().history();
        let mut checkout = store.check_out(&arrival.slots_to_store())?;
        arrival.merge(&mut checkout);
        store.check_in(&checkout);
        let awaits_rebuild = arrival.series().awaits_rebuild();
        if !awaits_rebuild && arrival.series().history() != history_before {
            changed_workloads.insert(arrival.series().workload());
        }
        if awaits_rebuild || arrival.needs_refold() {
            to_refold.push(arrival.series().row.id);
        }
        tokio::task::consume_budget().await;
    }

    store.save(tx).await?;
    Series::save_all(tx, &loaded).await?;
    if !to_refold.is_empty() {
        db::compaction::mark_for_refold(tx, &to_refold).await?;
    }
    Ok(changed_workloads)
}

/// Rebuilds the recommenders of some series whose past has changed, and returns their workloads.
async fn refold_some(tx: &mut PgConnection, cluster_id: i32) -> sqlx::Result<BTreeSet<WorkloadKey>> {
    let keys = db::compaction::take_refolds(&mut *tx, cluster_id, REFOLDS_IN_A_PASS).await?;
    if keys.is_empty() {
        return Ok(BTreeSet::new());
    }
    let keys: Vec<&SeriesKey> = keys.iter().collect();
    let rows = db::series::find(&mut *tx, cluster_id, &keys).await?;
    let mut loaded = Series::open_rebuilding_at_most(tx, rows, 0).await?;
    for series in &mut loaded {
        series.rebuild(tx).await?;
    }
    Series::save_all(tx, &loaded).await?;
    Ok(loaded.iter().map(Series::workload).collect())
}
