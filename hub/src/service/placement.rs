//! The transaction in which the hub changes what clusters should have.

#[cfg(test)]
mod tests;
mod undoing;
mod waiting;

use std::collections::{BTreeSet, HashMap};

use ring::digest::{SHA256, digest};
use serde_json::Value;
use shipshape_core::placement::{self, Cluster, Policy};
use shipshape_crds::fleet_policy::Stored;
use shipshape_transport::trace;
use uuid::Uuid;

use self::waiting::Choice;
use super::{Service, halts};
use crate::db::{
    self, PgConnection, PgTransaction, Share,
    placement::{Assignment, AssignmentKey, Assignments, Changed, NewGeneration, StoredPolicy},
    stored,
    variants::Variant,
};

/// Each cluster's generation names the policies that have changed, unless there are more than this.
const MOST_NAMED_POLICIES: usize = 32;

/// A transaction that holds the fleet's counter row, so that such changes happen one at a time.
pub(super) struct FleetChange {
    pub tx: PgTransaction,
    generation: i64,
    /// The ids of the clusters that are to get that generation.
    affected: BTreeSet<i32>,
    /// What each changed assignment was when the transaction began. No agent has seen the steps since.
    committed: HashMap<AssignmentKey, Option<Assignment>>,
    /// The ids of the clusters whose labels the transaction has set.
    relabelled: BTreeSet<i32>,
}

impl Service {
    pub(super) async fn begin_change(&self) -> sqlx::Result<FleetChange> {
        let mut tx = self.pool.within_share(Share::FleetChanges).begin().await?;
        let generation = db::placement::next_generation(&mut tx).await?;
        Ok(FleetChange {
            tx,
            generation,
            affected: BTreeSet::new(),
            committed: HashMap::new(),
            relabelled: BTreeSet::new(),
        })
    }
}

impl FleetChange {
    /// Brings the assignments up to date, and returns those that it removed.
    pub async fn place(&mut self, changed: Changed<'_>) -> sqlx::Result<Vec<AssignmentKey>> {
        let current = db::placement::assignments(&mut *self.tx, changed).await?;
        let clusters = db::clusters::all_or_one(&mut *self.tx, changed.cluster_id()).await?;
        self.relabelled.extend(changed.cluster_id());
        let mut held = current.clone();
        for (key, committed) in &self.committed {
            match committed {
                Some(assignment) => held.insert(*key, *assignment),
                None => held.remove(key),
            };
        }
        let wanted = Wanted::find(&mut self.tx, &clusters, changed.policy_ids(), &held, &self.relabelled).await?;
        let difference = placement::difference(&current, &wanted.assignments);
        for key in difference.upserts.iter().map(|(key, _)| key).chain(&difference.removals) {
            self.committed.entry(*key).or_insert(current.get(key).copied());
        }
        let variant_ids: BTreeSet<Uuid> = difference.upserts.iter().filter_map(|(_, new)| new.variant_id).collect();
        if !variant_ids.is_empty() {
            let variants = Vec::from_iter(wanted.variants.iter().filter(|variant| variant_ids.contains(&variant.id)));
            db::variants::insert(&mut *self.tx, &variants).await?;
        }
        db::placement::unassign(&mut *self.tx, &difference.removals).await?;
        db::placement::assign(&mut *self.tx, &difference.upserts, self.generation).await?;

        self.affected.extend(difference.removals.iter().map(|key| key.cluster_id));
        self.affected.extend(difference.upserts.iter().map(|(key, _)| key.cluster_id));
        // A new cluster needs a generation even if no policy selects it.
        self.affected.extend(changed.cluster_id());
        Ok(difference.removals)
    }

    /// Locks a cluster's row ahead of the commit. Halts wait from here on, so the commit must follow at once.
    pub async fn lock_cluster(&mut self, cluster_id: i32) -> sqlx::Result<()> {
        db::halts::lock(&mut self.tx).await?;
        db::placement::lock_cluster(&mut self.tx, cluster_id).await
    }

    /// Gives each affected cluster a new generation and its new labels, and commits. A halt needs the clusters' rows too,
    /// so they are locked last.
    pub async fn commit(mut self) -> sqlx::Result<()> {
        let cluster_ids: Vec<i32> = self.affected.into_iter().collect();
        let traceparent = trace::current();
        let policy_ids = Vec::from_iter(BTreeSet::from_iter(self.committed.keys().map(|key| key.policy_id)));
        let generation = NewGeneration {
            number: self.generation,
            id: Uuid::new_v4(),
            traceparent: &traceparent,
            changed_policies: (policy_ids.len() <= MOST_NAMED_POLICIES).then_some(policy_ids.as_slice()),
        };
        let has_labels = !self.relabelled.is_empty();
        if has_labels {
            db::halts::lock(&mut self.tx).await?;
        }
        db::placement::advance_clusters(&mut *self.tx, &cluster_ids, generation).await?;
        if has_labels {
            let relabelled = db::placement::store_labels(&mut self.tx).await?;
            halts::halt_newly_selected(&mut self.tx, &relabelled).await?;
        }
        // A removal or an adoption affects no cluster, and so has them all read again.
        db::sessions::wake_replicas_for(&mut *self.tx, &cluster_ids).await?;
        self.tx.commit().await
    }
}

/// What some clusters should have.
pub(super) struct Wanted {
    pub assignments: Assignments,
    /// The variants that the assignments name.
    variants: Vec<Variant>,
}

/// A revision's id, and for each of its overrides whether it selects a cluster.
type VariantKey = (Uuid, Vec<bool>);

impl Wanted {
    /// Places every policy, or only those among `policy_ids`.
    pub async fn find(
        connection: &mut PgConnection,
        clusters: &[Cluster<i32>],
        policy_ids: Option<&[i32]>,
        held: &Assignments,
        relabelled: &BTreeSet<i32>,
    ) -> sqlx::Result<Self> {
        let policies = db::placement::policies(&mut *connection, policy_ids).await?;
        let mut placed = vec![];
        let mut waiting = vec![];
        for StoredPolicy { id: policy_id, policy } in &policies {
            for cluster in clusters {
                let key = AssignmentKey { cluster_id: cluster.id, policy_id: *policy_id };
                let revision_id = policy.place(cluster, held.get(&key).map(|held| held.revision_id));
                placed.extend(revision_id.map(|revision_id| (key, cluster, revision_id)));
                let is_selected = policy.current.selector.selects(&cluster.name, &cluster.labels);
                if is_selected && revision_id != Some(policy.current.id) {
                    waiting.push(Waiting { key, cluster, policy });
                }
            }
        }
        let revision_ids: BTreeSet<Uuid> = placed.iter().map(|(_, _, revision_id)| *revision_id).collect();
        let overridden = db::variants::overridden(&mut *connection, &Vec::from_iter(revision_ids)).await?;

        let mut assignments = Assignments::new();
        let mut variants = HashMap::<VariantKey, Variant>::new();
        for (key, cluster, revision_id) in placed {
            let variant_id = overridden.get(&revision_id).map(|revision| {
                let selecting =
                    revision.overrides.iter().map(|item| item.clusters.selects(&cluster.name, &cluster.labels));
                let entry = variants.entry((revision_id, selecting.collect()));
                entry.or_insert_with(|| variant_for(cluster, revision_id, revision)).id
            });
            assignments.insert(key, Assignment { revision_id, variant_id });
        }
        let mut wanted = Self { assignments, variants: variants.into_values().collect() };
        waiting.retain(|Waiting { key, .. }| {
            relabelled.contains(&key.cluster_id) || wanted.assignments.get(key) != held.get(key)
        });
        if !waiting.is_empty() {
            wanted.reconsider(connection, &waiting, held).await?;
        }
        Ok(wanted)
    }

    /// Decides again for waiting clusters that have new labels, or do not have what the earlier revision gives them.
    async fn reconsider(
        &mut self,
        connection: &mut PgConnection,
        waiting: &[Waiting<'_>],
        held: &Assignments,
    ) -> sqlx::Result<()> {
        let mut ids = BTreeSet::new();
        for Waiting { key, policy, .. } in waiting {
            ids.insert(policy.current.id);
            ids.extend(self.assignments.get(key).map(|offered| offered.revision_id));
            ids.extend(held.get(key).map(|held| held.spec_id()));
        }
        let mut documents = HashMap::new();
        for row in db::deliveries::revisions(connection, &Vec::from_iter(ids)).await? {
            let document: Value = stored(serde_json::from_str(&row.document))?;
            documents.insert(row.id, stored(Stored::read(document))?);
        }
        let document = |id: Uuid| documents.get(&id).ok_or(sqlx::Error::RowNotFound);

        for Waiting { key, cluster, policy } in waiting {
            let current =
                waiting::Revision { document: document(policy.current.id)?, selector: &policy.current.selector };
            let offered_id = self.assignments.get(key).map(|offered| offered.revision_id);
            let earlier = match policy.earlier.iter().find(|earlier| Some(earlier.id) == offered_id) {
                Some(found) => Some(waiting::Revision { document: document(found.id)?, selector: &found.selector }),
                None => None,
            };
            let held = held.get(key);
            let manifest = held.map(|held| document(held.spec_id())).transpose()?.map(|held| &held.template);
            match waiting::choose(cluster, manifest, earlier, current)? {
                Choice::Earlier => {}
                Choice::Held => self.assignments.extend(held.map(|held| (*key, *held))),
                Choice::Nothing => {
                    self.assignments.remove(key);
                }
            }
        }
        Ok(())
    }
}

/// A cluster that a policy's current revision selects, and has not reached.
struct Waiting<'a> {
    key: AssignmentKey,
    cluster: &'a Cluster<i32>,
    policy: &'a Policy<Uuid>,
}

/// The id depends only on the revision and the result, so a cluster is sent nothing if other overrides change nothing.
fn variant_for(cluster: &Cluster<i32>, revision_id: Uuid, revision: &Stored) -> Variant {
    let mut document = revision.manifest_for(&cluster.name, &cluster.labels);
    document.sort_all_objects();
    let hash = digest(&SHA256, format!("{revision_id}{document}").as_bytes());
    let id = Uuid::from_bytes(std::array::from_fn(|index| hash.as_ref()[index]));
    Variant { id, revision_id, document }
}
