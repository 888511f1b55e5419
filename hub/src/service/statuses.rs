//! Stores the status that each agent reports for each policy, and finds the statuses that a watch has yet to see.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use shipshape_proto::{
    Timestamp,
    v1::{Policy, PolicyInCluster, PolicyKey, PolicyStatus, StatusReport, Upcoming},
};

use super::{Page, Service};
use crate::{
    db::{
        self,
        statuses::{ChangedStatus, PolicyName, StatusKey, StatusRow, UpcomingObject},
    },
    error::CallResult,
};

const MOST_UPCOMING: usize = 10;
const MOST_MESSAGE_BYTES: usize = 2000;
/// This keeps a statement's JSON well below the 256 MB that PostgreSQL allows.
const STATUSES_IN_A_STATEMENT: usize = 2000;

/// The filters that a listing of policies supports.
pub(super) const POLICY_FILTERS: &[&str] = &["namespace", "name", "kind", "search"];

/// Where a policy was made. A policy of the hub's and a local one may have the same name.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Hub,
    Local,
}

impl Origin {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hub => "hub",
            Self::Local => "local",
        }
    }
}

pub struct ClusterReport {
    pub cluster_id: i32,
    pub report: StatusReport,
}

/// What some reports say, taken together. Where they disagree about a status, the last one counts.
#[derive(Default)]
struct Merged<'a> {
    /// The ids of the clusters that have no statuses but those in `changed`.
    reset: BTreeSet<i32>,
    changed: BTreeMap<StatusKey, &'a PolicyStatus>,
    gone: BTreeSet<StatusKey>,
}

impl<'a> Merged<'a> {
    fn add(&mut self, ClusterReport { cluster_id, report }: &'a ClusterReport) {
        if report.reset {
            self.reset.insert(*cluster_id);
            let first_of = |cluster_id| StatusKey { cluster_id, local: false, policy: PolicyName::default() };
            self.changed.extract_if(first_of(*cluster_id)..first_of(cluster_id + 1), |_, _| true).for_each(drop);
        }
        for key in report.gone.iter().filter_map(|status| status_key(*cluster_id, status)) {
            self.changed.remove(&key);
            self.gone.insert(key);
        }
        for status in &report.changed {
            self.changed.extend(status_key(*cluster_id, status).map(|key| (key, status)));
        }
    }
}

impl Service {
    /// Stores the reports of many clusters in one transaction.
    pub async fn note_reports(&self, reports: &[ClusterReport]) -> sqlx::Result<()> {
        match self.store_reports(reports).await {
            // One of the clusters was removed meanwhile. The second try leaves it out.
            Err(sqlx::Error::Database(error)) if error.is_foreign_key_violation() => self.store_reports(reports).await,
            result => result,
        }
    }

    async fn store_reports(&self, reports: &[ClusterReport]) -> sqlx::Result<()> {
        let mut merged = Merged::default();
        for report in reports {
            merged.add(report);
        }
        let reset_ids = Vec::from_iter(merged.reset);
        let mut gone = Vec::from_iter(merged.gone);
        let mut changed = Vec::from_iter(merged.changed.into_iter().map(|(key, status)| status_row(key, status)));
        let mut tx = self.pool.begin().await?;
        if !reset_ids.is_empty() {
            let stored = db::statuses::of_clusters(&mut *tx, &reset_ids).await?;
            gone.extend(leave_out_repeats(&mut changed, stored));
        }
        if !gone.is_empty() {
            db::statuses::delete(&mut *tx, &gone).await?;
        }
        for statuses in changed.chunks(STATUSES_IN_A_STATEMENT) {
            db::statuses::upsert(&mut *tx, statuses).await?;
        }
        // A halt needs the clusters' rows too, so they are locked last.
        if !reset_ids.is_empty() {
            db::statuses::mark_reported(&mut *tx, &reset_ids).await?;
        }
        tx.commit().await
    }

    #[cfg(test)]
    pub async fn note_statuses(&self, cluster_id: i32, report: &StatusReport) -> sqlx::Result<()> {
        self.note_reports(&[ClusterReport { cluster_id, report: report.clone() }]).await
    }

    /// The statuses that changed between the page's moments. Each is returned as a policy with one cluster.
    pub async fn changed_statuses(&self, page: &Page) -> CallResult<Vec<Policy>> {
        page.only_by(POLICY_FILTERS)?;
        let rows = db::statuses::changed(&self.pool, page.filter(), page.policy_kind()?).await?;
        Ok(rows.into_iter().map(policy_message).collect())
    }
}

/// An agent that reconnects reports every status again. This removes from `reported`, which is sorted by key, what is stored
/// already. It returns the keys of the stored statuses that are not reported.
fn leave_out_repeats(reported: &mut Vec<StatusRow>, stored: Vec<StatusRow>) -> Vec<StatusKey> {
    let mut are_new = vec![true; reported.len()];
    let mut unreported = vec![];
    for old in stored {
        match reported.binary_search_by(|new| new.key.cmp(&old.key)) {
            Ok(index) => are_new[index] = reported[index] != old,
            Err(_) => unreported.push(old.key),
        }
    }
    *reported = reported.drain(..).zip(are_new).filter_map(|(status, is_new)| is_new.then_some(status)).collect();
    unreported
}

fn status_key(cluster_id: i32, status: &PolicyStatus) -> Option<StatusKey> {
    Some(StatusKey { cluster_id, local: status.local, policy: storable_policy_name(status.key.as_ref()?) })
}

fn status_row(key: StatusKey, status: &PolicyStatus) -> StatusRow {
    StatusRow {
        key,
        revision_id: db::name(&status.revision_id),
        phase: db::name(&status.phase),
        message: db::storable(&status.message, MOST_MESSAGE_BYTES),
        matched: status.matched,
        pending: status.pending,
        due: status.due,
        harm: db::storable(&status.harm, MOST_MESSAGE_BYTES),
        upcoming: status.upcoming.iter().take(MOST_UPCOMING).map(storable_upcoming).collect(),
        is_cross_namespace: status.is_cross_namespace,
        dry_run: status.dry_run,
    }
}

pub(super) fn storable_policy_name(key: &PolicyKey) -> PolicyName {
    PolicyName { kind: db::name(&key.kind), namespace: db::name(&key.namespace), name: db::name(&key.name) }
}

fn storable_upcoming(upcoming: &Upcoming) -> UpcomingObject {
    UpcomingObject { object: db::name(&upcoming.object), due_at: upcoming.due_at.map(Timestamp::to_jiff) }
}

pub(super) fn upcoming_messages(objects: Vec<UpcomingObject>) -> Vec<Upcoming> {
    let message = |UpcomingObject { object, due_at }| Upcoming { object, due_at: due_at.map(Timestamp::from) };
    objects.into_iter().map(message).collect()
}

fn policy_message(status: ChangedStatus) -> Policy {
    let origin = if status.local { Origin::Local } else { Origin::Hub };
    let revision = status.revision as u32;
    let cluster = PolicyInCluster {
        name: status.cluster,
        phase: status.phase,
        message: status.message,
        connected: true,
        reported: true,
        matched: status.matched as u32,
        pending: status.pending as u32,
        revision,
        upcoming: upcoming_messages(status.upcoming.0),
        spec_id: status.revision_id,
        overrides: vec![],
    };
    Policy {
        kind: status.kind,
        namespace: status.namespace,
        name: status.name,
        origin: origin.as_str().into(),
        revision,
        clusters: vec![cluster],
        ..Policy::default()
    }
}
