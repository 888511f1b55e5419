//! What clusters should have, and what they have accepted. Most methods serve many sessions at once.

#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use shipshape_core::sync;
use shipshape_crds::{Kind, budget::BudgetSpec};
use shipshape_proto::v1::{Generation, PolicyKey, PolicyRevision};
use uuid::Uuid;

use super::Service;
pub use crate::db::deliveries::Reader;
use crate::{
    db::{
        self,
        deliveries::{Acceptance, CurrentGeneration, Revision},
    },
    error::CallResult,
};

/// What a cluster should have, as of one generation.
pub struct Desired {
    pub generation: sync::Generation,
    /// The ids of the revisions of its policies and budgets. A revision with overrides goes by the id of its variant.
    pub revisions: Vec<Uuid>,
    /// If this is given, `revisions` covers only the policies with these ids. The others are as the reader knows them.
    pub changed_policies: Option<Vec<i32>>,
    pub traceparent: String,
}

impl From<CurrentGeneration> for Desired {
    fn from(row: CurrentGeneration) -> Self {
        let generation = sync::Generation { number: row.number as u64, id: row.id.to_string() };
        Self {
            generation,
            revisions: row.revision_ids,
            changed_policies: row.changed_policies,
            traceparent: row.traceparent,
        }
    }
}

/// A revision, ready to be sent to an agent. It never changes, so it may be cached.
pub struct Assigned {
    pub id: Uuid,
    pub policy_id: i32,
    /// Every session that has the policy shares this.
    pub key: Arc<PolicyKey>,
    pub message: PolicyRevision,
    pub budget: Option<BudgetSpec>,
}

impl From<Revision> for Assigned {
    fn from(row: Revision) -> Self {
        let key = PolicyKey { kind: row.kind, namespace: row.namespace, name: row.name };
        let message = PolicyRevision {
            key: Some(key.clone()),
            revision: row.number as u32,
            revision_id: row.id.to_string(),
            author: row.author,
            document: row.document,
            traceparent: row.traceparent,
            keeps_holds: row.keeps_holds,
        };
        Self {
            id: row.id,
            policy_id: row.policy_id,
            key: Arc::new(key),
            message,
            budget: row.budget.map(|spec| spec.0),
        }
    }
}

impl Service {
    /// What each reader's cluster should have, in their order. A cluster that is gone or needs adoption gets `None`.
    pub async fn read_desired(&self, readers: &[Reader]) -> sqlx::Result<Vec<Option<Desired>>> {
        let rows = db::deliveries::current_generations(&self.pool, readers).await?;
        let mut by_index: HashMap<_, _> = rows.into_iter().map(|row| (row.index as usize, row.into())).collect();
        Ok((0..readers.len()).map(|index| by_index.remove(&index)).collect())
    }

    /// All that each of these clusters should have, by id.
    #[cfg(test)]
    pub async fn desired(&self, cluster_ids: &[i32]) -> sqlx::Result<HashMap<i32, Desired>> {
        let readers = Vec::from_iter(cluster_ids.iter().map(|&id| Reader { cluster_id: id, known_generation: None }));
        let desired = self.read_desired(&readers).await?;
        Ok(cluster_ids.iter().zip(desired).filter_map(|(id, desired)| Some((*id, desired?))).collect())
    }

    pub async fn revisions(&self, ids: &[Uuid]) -> sqlx::Result<Vec<(Uuid, Assigned)>> {
        let revisions = db::deliveries::revisions(&self.pool, ids).await?;
        Ok(revisions.into_iter().map(|revision| (revision.id, revision.into())).collect())
    }

    /// The workloads among `removals` whose children the cluster is to delete too.
    pub async fn cascades(&self, cluster_id: i32, removals: &[PolicyKey]) -> CallResult<Vec<PolicyKey>> {
        if !removals.iter().any(|key| key.kind.parse().is_ok_and(Kind::is_workload)) {
            return Ok(vec![]);
        }
        let cascades = db::deliveries::cascades(&self.pool, cluster_id).await?;
        Ok(cascades.into_iter().map(PolicyKey::from).filter(|key| removals.contains(key)).collect())
    }

    /// Records that each cluster's agent has stored a generation. Returns each generation's age in seconds, by cluster.
    pub async fn note_accepted(&self, generations: &[(i32, Generation)]) -> sqlx::Result<HashMap<i32, f64>> {
        let acceptances: Vec<Acceptance> = generations
            .iter()
            .map(|(cluster_id, generation)| Acceptance { cluster_id: *cluster_id, generation_id: &generation.id })
            .collect();
        let accepted = db::deliveries::accept(&self.pool, &acceptances).await?;
        Ok(accepted.into_iter().map(|generation| (generation.cluster_id, generation.age_seconds)).collect())
    }
}
