//! Answers one request of the records or usage stream, or the report of a survey.
//!
//! Each request looks its cluster up again, so a cluster that is removed cannot go on through a stream that it has open.

use std::{collections::HashSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shipshape_proto::v1::{RecordsRequest, RecordsResponse, ReportSurveyRequest, UsageRequest, UsageResponse};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};
use tonic::Status;
use uuid::Uuid;

use super::shared::Link;
use crate::pki::Peer;

const RAISES_AT_ONCE: usize = 4;
/// When raises come faster than this allows, the queue is the cheaper way, since it takes them together.
const TURN_WITHIN: Duration = Duration::from_secs(5);

/// Takes the uploads that call for a raise past the queue. A cluster has one place, so that none can crowd out the others.
pub(super) struct RaiseLane {
    turns: Semaphore,
    clusters: Mutex<HashSet<i32>>,
}

impl Default for RaiseLane {
    fn default() -> Self {
        Self { turns: Semaphore::new(RAISES_AT_ONCE), clusters: Mutex::default() }
    }
}

struct Place<'a> {
    lane: &'a RaiseLane,
    cluster_id: i32,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.lane.clusters.lock().remove(&self.cluster_id);
    }
}

impl RaiseLane {
    fn enter(&self, cluster_id: i32) -> Option<Place<'_>> {
        let was_free = self.clusters.lock().insert(cluster_id);
        was_free.then(|| Place { lane: self, cluster_id })
    }

    /// The whole fleet's slots end together. The raises that they call for form no line, or a surge would wait behind them.
    async fn turn(&self, batch: &UsageRequest) -> Option<SemaphorePermit<'_>> {
        let newest = batch.series.iter().flat_map(|series| &series.unix_seconds).max()?;
        if batch.ended_before.is_some_and(|end| *newest < end.seconds) {
            return self.turns.try_acquire().ok();
        }
        timeout(TURN_WITHIN, self.turns.acquire()).await.ok()?.ok()
    }

    /// Returns false if the upload has to be queued after all. If a fault is the cause, the queue's loop will report it.
    async fn compact(&self, link: &Link, cluster_id: i32, batch: &UsageRequest) -> bool {
        let Some(_place) = self.enter(cluster_id) else { return false };
        let Some(_turn) = self.turn(batch).await else { return false };
        let now = jiff::Timestamp::now().as_second();
        let compacted = link.service.compact_at_once(cluster_id, batch, now, link.usage_retention).await;
        let Ok(Some(samples)) = compacted else { return false };
        link.metrics.compacted_samples.inc_by(samples);
        true
    }
}

pub async fn store_records(link: Arc<Link>, peer: Arc<Peer>, batch: RecordsRequest) -> Result<RecordsResponse, Status> {
    let journal: Uuid = batch.journal_id.parse().map_err(|_| Status::invalid_argument("journal_id must be a UUID"))?;
    let cluster = link.enrolled(&peer).await?;
    let sequence = link.service.store_entries(&cluster.name, journal, &batch).await?;
    link.metrics.journal_entries.inc_by(batch.entries.len() as u64);
    Ok(RecordsResponse { sequence })
}

pub async fn store_usage(link: Arc<Link>, peer: Arc<Peer>, batch: UsageRequest) -> Result<UsageResponse, Status> {
    let cluster = link.enrolled(&peer).await?;
    let is_compacted = batch.calls_for_raise && link.raises.compact(&link, cluster.id, &batch).await;
    if !is_compacted {
        link.service.append_usage(cluster.id, &batch).await?;
    }
    let samples = batch.series.iter().map(|series| series.unix_seconds.len() as u64).sum();
    link.metrics.samples.inc_by(samples);
    Ok(UsageResponse::default())
}

pub async fn store_survey(link: &Link, peer: &Peer, report: ReportSurveyRequest) -> Result<(), Status> {
    let outcome = report.outcome.ok_or_else(|| Status::invalid_argument("the report has no outcome"))?;
    let cluster = link.enrolled(peer).await?;
    let _turn = link.inventories.acquire().await;
    Ok(link.service.note_survey(cluster.id, outcome).await?)
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;
    use shipshape_proto::{Timestamp, v1::UsageSeries};

    use super::*;

    #[tokio::test]
    async fn in_a_full_lane_a_surge_waits_and_the_raise_of_an_ended_slot_does_not() {
        let raise = |at| UsageRequest {
            series: vec![UsageSeries { unix_seconds: vec![at], ..Default::default() }],
            ended_before: Some(Timestamp { seconds: 300, nanos: 0 }),
            ..Default::default()
        };
        let of_ended_slot = raise(299);
        let surge = raise(329);
        let lane = RaiseLane::default();
        assert!(lane.turn(&of_ended_slot).await.is_some());

        let others = lane.turns.acquire_many(RAISES_AT_ONCE as u32).await.unwrap();
        assert!(matches!(lane.turn(&of_ended_slot).now_or_never(), Some(None)));
        let mut waiting = pin!(lane.turn(&surge));
        assert!(waiting.as_mut().now_or_never().is_none());

        drop(others);
        assert!(waiting.await.is_some());
    }
}
