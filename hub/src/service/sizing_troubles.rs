//! Stores the rollbacks and the starved pods that agents report, and lists what is wrong with sizes.

#[cfg(test)]
pub(super) mod tests;

use std::collections::BTreeMap;

use shipshape_proto::v1;

use super::{Service, savings, statuses::storable_policy_name};
use crate::{
    db::{
        self,
        series::SeriesKey,
        sizing_troubles::{NewSizingTrouble, SizingTroubleKind, SizingTroubleRow},
    },
    error::CallResult,
};

const MOST_IN_A_CLUSTER: usize = 1000;
const MOST_MESSAGE_BYTES: usize = 2000;

impl Service {
    /// Replaces the cluster's list. Other clusters' advice follows in [`Self::note_harms`].
    pub async fn note_sizing_troubles(&self, cluster_id: i32, report: v1::SizingTroubles) -> CallResult<()> {
        let troubles = storable_troubles(&report.items);
        if troubles.is_empty() {
            self.clear_sizing_troubles(&[cluster_id]).await?;
        } else {
            let mut connection = self.pool.acquire().await?;
            savings::note_rollbacks(&mut connection, cluster_id, &troubles).await?;
            db::sizing_troubles::set(&mut *connection, cluster_id, &troubles).await?;
        }
        Ok(())
    }

    pub async fn clear_sizing_troubles(&self, cluster_ids: &[i32]) -> sqlx::Result<()> {
        db::sizing_troubles::clear(&self.pool, cluster_ids).await
    }

    /// The troubles that count now, in one cluster or in all.
    pub(super) async fn sizing_troubles(&self, cluster: Option<&str>) -> sqlx::Result<Vec<SizingTroubleRow>> {
        db::sizing_troubles::list(&self.pool, cluster).await
    }

    pub(super) async fn series_with_only_zero_cpu(&self, cluster: &str) -> sqlx::Result<Vec<SeriesKey>> {
        let Some(cluster_id) = db::clusters::find_id(&self.pool, cluster).await? else { return Ok(vec![]) };
        db::series::with_only_zero_cpu(&self.pool, cluster_id).await
    }
}

/// A workload keeps the first of its troubles of each kind under each policy.
fn storable_troubles(reported: &[v1::SizingTrouble]) -> Vec<NewSizingTrouble> {
    let mut troubles = BTreeMap::new();
    for trouble in reported.iter().filter_map(storable_trouble).take(MOST_IN_A_CLUSTER) {
        let workload = (trouble.namespace.clone(), trouble.workload.clone());
        let policy = (trouble.policy_kind.clone(), trouble.policy_namespace.clone(), trouble.policy_name.clone());
        troubles.entry((trouble.kind, workload, policy)).or_insert(trouble);
    }
    troubles.into_values().collect()
}

/// Returns `None` for a kind of trouble that a later version has added.
fn storable_trouble(trouble: &v1::SizingTrouble) -> Option<NewSizingTrouble> {
    let kind = match trouble.kind() {
        v1::SizingTroubleKind::Rollback => SizingTroubleKind::Rollback,
        v1::SizingTroubleKind::Starved => SizingTroubleKind::Starved,
        v1::SizingTroubleKind::Unspecified => return None,
    };
    let policy = storable_policy_name(trouble.policy.as_ref()?);
    Some(NewSizingTrouble {
        kind,
        namespace: db::name(&trouble.namespace),
        workload: db::name(&trouble.workload),
        policy_kind: policy.kind,
        policy_namespace: policy.namespace,
        policy_name: policy.name,
        is_local: trouble.local,
        message: db::storable(&trouble.message, MOST_MESSAGE_BYTES),
        since: trouble.since.map_or(0, |since| since.seconds),
        until: trouble.until.map(|until| until.seconds),
    })
}
