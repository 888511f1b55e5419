//! Halting and resuming clusters. A halt marks each cluster that it selects, so that no change of labels can lift it.

#[cfg(test)]
mod tests;

use std::time::Duration;

use shipshape_core::placement::Cluster;
use shipshape_crds::selector::ClusterSelector;
use shipshape_proto::v1::HaltState;
use shipshape_transport::trace;
use tokio::time::Instant;

use super::{Service, Subject};
pub use crate::db::halts::Confirmation;
use crate::{
    access::Caller,
    db::{
        self, PgConnection,
        halts::{ClusterHalt, Order},
        placement::NewLabels,
    },
    error::CallResult,
    refusal::Refusal,
};

const CONFIRMED_WITHIN: Duration = Duration::from_secs(3);
const POLL_EVERY: Duration = Duration::from_millis(50);

/// Halts the clusters that have just come under a halt's selector. The transaction must hold the halts' lock.
pub(super) async fn halt_newly_selected(tx: &mut PgConnection, relabelled: &[NewLabels]) -> sqlx::Result<()> {
    let halts = db::halts::in_force(&mut *tx).await?;
    let newly_selected = relabelled.iter().filter(|cluster| {
        halts.iter().any(|halt| {
            let was_selected = cluster.before.as_ref().is_some_and(|labels| halt.selects(&cluster.name, labels));
            halt.selects(&cluster.name, &cluster.after) && !was_selected
        })
    });
    let cluster_ids: Vec<i32> = newly_selected.map(|cluster| cluster.cluster_id).collect();
    if !cluster_ids.is_empty() {
        db::halts::mark(tx, &cluster_ids, Order::Halt, &trace::current()).await?;
    }
    Ok(())
}

impl Service {
    /// Halts, and waits a moment for the connected agents to confirm.
    pub async fn halt(&self, requested: &ClusterSelector, caller: &Caller) -> CallResult<Vec<HaltState>> {
        let cluster_ids = self.store_order(Order::Halt, requested, caller).await?;
        let states = self.wait_for_confirmations(&cluster_ids).await?;
        Ok(states.into_iter().map(state_message).collect())
    }

    /// Resumes, and waits a moment for the connected agents to confirm. A cluster that needs an upgrade stays halted,
    /// which its state shows. The others are resumed all the same.
    pub async fn resume(&self, requested: &ClusterSelector, caller: &Caller) -> CallResult<Vec<HaltState>> {
        let cluster_ids = self.store_order(Order::Resume, requested, caller).await?;
        let states = self.wait_for_confirmations(&cluster_ids).await?;
        for state in states.iter().filter(|state| state.needs_upgrade) {
            tracing::warn!(cluster = %state.cluster, "not resumed, because its agent needs an upgrade");
        }
        Ok(states.into_iter().map(state_message).collect())
    }

    /// Returns the ids of the clusters that the order reaches.
    async fn store_order(&self, order: Order, requested: &ClusterSelector, caller: &Caller) -> CallResult<Vec<i32>> {
        let selector = requested.and(&caller.scope);
        let mut tx = self.pool.begin().await?;
        db::halts::lock(&mut tx).await?;
        let clusters = db::clusters::all(&mut *tx).await?;
        let reached = selected(&clusters, &selector);
        // In an emergency, a misspelt selector must not pass for a halt.
        if reached.is_empty() && requested.to_string() != "*" {
            let word = requested.to_string();
            let hint = if selected(&clusters, &caller.scope).iter().any(|cluster| cluster.name == word) {
                format!("to select the cluster of that name, write `name={word}`")
            } else {
                "`shipshape get clusters` shows their labels".to_owned()
            };
            let message = format!("{selector} selects no cluster; {hint}");
            return Err(Refusal::not_found(message).into());
        }

        let reached_ids = ids(&reached);
        db::halts::mark(&mut tx, &reached_ids, order, &trace::current()).await?;
        match order {
            Order::Halt => db::halts::insert(&mut *tx, &selector).await?,
            Order::Resume => {
                // What stays halted needs an upgrade. It has a halt of its own, and keeps no selector in force.
                let left_halted = db::halts::halted_among(&mut *tx, &reached_ids).await?;
                lift_halts(&mut tx, &clusters, &selector, &left_halted, caller).await?;
            }
        }

        let names: Vec<&str> = reached.iter().map(|cluster| cluster.name.as_str()).collect();
        let subject = Subject { reached: &names, ..Subject::default() };
        let action = match order {
            Order::Halt => "halt",
            Order::Resume => "resume",
        };
        subject.note(&mut *tx, &caller.name, action, &format!("clusters {selector}")).await?;
        db::sessions::wake_replicas_for(&mut *tx, &reached_ids).await?;
        tx.commit().await?;
        Ok(reached_ids)
    }

    /// Returns once every connected cluster has confirmed its order, or the time is up.
    async fn wait_for_confirmations(&self, cluster_ids: &[i32]) -> sqlx::Result<Vec<ClusterHalt>> {
        let deadline = Instant::now() + CONFIRMED_WITHIN;
        while db::halts::is_any_awaited(&self.pool, cluster_ids).await? && Instant::now() < deadline {
            tokio::time::sleep(POLL_EVERY).await;
        }
        db::halts::states(&self.pool, cluster_ids).await
    }

    pub async fn note_halts_confirmed(&self, confirmations: &[Confirmation]) -> sqlx::Result<()> {
        db::halts::confirm(&self.pool, confirmations).await
    }
}

/// Ends each halt that the resume covers or shares a cluster with, if it lies within the caller's scope and none of its
/// clusters is still halted, apart from those in `ignored_ids`. A halt that stays goes on catching clusters that come to
/// match it.
async fn lift_halts(
    tx: &mut PgConnection,
    clusters: &[Cluster<i32>],
    resumed: &ClusterSelector,
    ignored_ids: &[i32],
    caller: &Caller,
) -> sqlx::Result<()> {
    for halt in db::halts::in_force(&mut *tx).await? {
        let under_halt = selected(clusters, &halt);
        let shares_a_cluster = under_halt.iter().any(|cluster| resumed.selects(&cluster.name, &cluster.labels));
        let is_meant = halt.is_within(resumed) || shares_a_cluster;
        if is_meant && halt.is_within(&caller.scope) {
            let mut cluster_ids = ids(&under_halt);
            cluster_ids.retain(|id| !ignored_ids.contains(id));
            db::halts::delete_if_resumed(&mut *tx, &halt, &cluster_ids).await?;
        }
    }
    Ok(())
}

fn selected<'a>(clusters: &'a [Cluster<i32>], selector: &ClusterSelector) -> Vec<&'a Cluster<i32>> {
    clusters.iter().filter(|cluster| selector.selects(&cluster.name, &cluster.labels)).collect()
}

fn ids(clusters: &[&Cluster<i32>]) -> Vec<i32> {
    clusters.iter().map(|cluster| cluster.id).collect()
}

fn state_message(state: ClusterHalt) -> HaltState {
    HaltState {
        cluster: state.cluster,
        halted: state.is_halted,
        confirmed: state.is_confirmed,
        connected: state.is_connected,
    }
}
