//! The reads and writes that the sessions of one replica share in order to keep their clusters in step.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use shipshape_core::{calendar, permits::Terms, sync};
use shipshape_proto::v1::{Generation, PolicyKey};
use tonic::Status;
use uuid::Uuid;

use super::batch::Batch;
use crate::service::{Assigned, Desired, Reader, Service};

/// What a cluster should have, with the revisions themselves.
#[derive(Clone)]
pub struct Delivery {
    pub generation: sync::Generation,
    pub traceparent: String,
    pub set: Arc<RevisionSet>,
}

/// The revisions of a cluster's policies and budgets. Clusters that have the same ones share a set.
pub struct RevisionSet {
    /// The oldest policy comes first.
    pub revisions: Vec<Arc<Assigned>>,
    /// The id of each policy's revision. Budgets are not sent to agents, and are left out.
    pub ids: Arc<BTreeMap<Arc<PolicyKey>, String>>,
    pub terms: Terms,
}

impl RevisionSet {
    fn new(mut revisions: Vec<Arc<Assigned>>) -> Self {
        revisions.sort_by_key(|revision| revision.policy_id);
        let policies = revisions.iter().filter(|revision| revision.budget.is_none());
        let ids = policies.map(|policy| (policy.key.clone(), policy.message.revision_id.clone())).collect();
        Self { ids: Arc::new(ids), terms: budget_terms(&revisions), revisions }
    }
}

/// Combines the budgets among a cluster's revisions, in the order of their names.
fn budget_terms(revisions: &[Arc<Assigned>]) -> Terms {
    let mut by_name = BTreeMap::new();
    for revision in revisions {
        if let Some(budget) = &revision.budget {
            by_name.insert(&revision.key.name, budget.clone());
        }
    }
    let calendars = by_name.iter().filter_map(|(name, budget)| calendar::encode(name, &budget.calendar)).collect();
    let budgets: Vec<_> = by_name.into_values().collect();
    Terms { calendars, ..Terms::of(&budgets) }
}

struct Load {
    cluster_id: i32,
    last: Option<Delivery>,
}

impl Load {
    fn reader(&self) -> Reader {
        let known_generation = self.last.as_ref().map(|last| last.generation.number as i64);
        Reader { cluster_id: self.cluster_id, known_generation }
    }

    /// The sorted ids of all the revisions that the cluster should have.
    fn revision_ids(&self, desired: &Desired) -> Vec<Uuid> {
        let mut ids = desired.revisions.clone();
        if let Some(changed) = &desired.changed_policies
            && let Some(last) = &self.last
        {
            let unchanged = last.set.revisions.iter().filter(|revision| !changed.contains(&revision.policy_id));
            ids.extend(unchanged.map(|revision| revision.id));
        }
        ids.sort_unstable();
        ids
    }
}

pub struct Deliveries {
    loads: Batch<Load, Option<Delivery>>,
    acceptances: Batch<(i32, Generation), Option<f64>>,
}

impl Deliveries {
    pub fn new(service: &Service) -> Self {
        let loader = Arc::new(Loader { service: service.clone(), revisions: InUse::new(), sets: InUse::new() });
        let loads = Batch::new(move |loads: Vec<Load>| {
            let loader = loader.clone();
            async move { loader.load(&loads).await }
        });
        let acceptances = Batch::on(service, |service, accepted: Vec<(i32, Generation)>| async move {
            let ages = service.note_accepted(&accepted).await?;
            Ok(accepted.iter().map(|(cluster_id, _)| ages.get(cluster_id).copied()).collect())
        });
        Self { loads, acceptances }
    }

    /// `last` is what the session loaded before, if anything. Returns `None` if the cluster is gone, or must first be
    /// adopted.
    pub async fn load(&self, cluster_id: i32, last: Option<Delivery>) -> Result<Option<Delivery>, Status> {
        self.loads.submit(Load { cluster_id, last }).await
    }

    /// Returns the generation's age in seconds, if the database knows it.
    pub async fn note_accepted(&self, cluster_id: i32, generation: Generation) -> Result<Option<f64>, Status> {
        self.acceptances.submit((cluster_id, generation)).await
    }
}

/// Finds the values that some session still holds.
struct InUse<Key, Value>(Mutex<HashMap<Key, Weak<Value>>>);

impl<Key: Eq + Hash, Value> InUse<Key, Value> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, key: &Key) -> Option<Arc<Value>> {
        self.0.lock().get(key)?.upgrade()
    }

    fn share(&self, key: Key, value: Value) -> Arc<Value> {
        let value = Arc::new(value);
        self.0.lock().insert(key, Arc::downgrade(&value));
        value
    }

    fn forget_unused(&self) {
        self.0.lock().retain(|_, value| value.strong_count() > 0);
    }
}

struct Loader {
    service: Service,
    revisions: InUse<Uuid, Assigned>,
    /// By the sorted ids of their revisions.
    sets: InUse<Vec<Uuid>, RevisionSet>,
}

impl Loader {
    async fn load(&self, loads: &[Load]) -> sqlx::Result<Vec<Option<Delivery>>> {
        let readers = Vec::from_iter(loads.iter().map(Load::reader));
        let desired = self.service.read_desired(&readers).await?;
        let revision_ids = loads.iter().zip(&desired).map(|(load, desired)| Some(load.revision_ids(desired.as_ref()?)));
        let revision_ids = Vec::from_iter(revision_ids);
        let sets = self.sets(revision_ids.iter().flatten().collect()).await?;
        let deliveries = desired.into_iter().zip(&revision_ids).map(|(desired, ids)| {
            let Desired { generation, traceparent, .. } = desired?;
            Some(Delivery { generation, traceparent, set: sets[ids.as_ref()?].clone() })
        });
        Ok(deliveries.collect())
    }

    /// Returns a set for each list of ids. It fails if a revision is missing, because leaving that out would withdraw it
    /// from the cluster.
    async fn sets<'a>(&self, lists: HashSet<&'a Vec<Uuid>>) -> sqlx::Result<HashMap<&'a Vec<Uuid>, Arc<RevisionSet>>> {
        let mut sets = HashMap::new();
        let mut missing = vec![];
        for ids in lists {
            if let Some(set) = self.sets.get(ids) {
                sets.insert(ids, set);
            } else {
                missing.push(ids);
            }
        }
        if missing.is_empty() {
            return Ok(sets);
        }
        self.sets.forget_unused();
        let revision_ids = missing.iter().copied().flatten().copied().collect();
        let loaded = self.revisions(revision_ids).await?;
        for ids in missing {
            let revisions = ids.iter().map(|id| loaded.get(id).cloned().ok_or(sqlx::Error::RowNotFound));
            let set = RevisionSet::new(revisions.collect::<sqlx::Result<_>>()?);
            sets.insert(ids, self.sets.share(ids.clone(), set));
        }
        Ok(sets)
    }

    /// Reads from the database only the revisions that no session holds.
    async fn revisions(&self, ids: HashSet<Uuid>) -> sqlx::Result<HashMap<Uuid, Arc<Assigned>>> {
        let mut revisions = HashMap::new();
        let mut missing = vec![];
        for id in ids {
            if let Some(revision) = self.revisions.get(&id) {
                revisions.insert(id, revision);
            } else {
                missing.push(id);
            }
        }
        if missing.is_empty() {
            return Ok(revisions);
        }
        self.revisions.forget_unused();
        for (id, revision) in self.service.revisions(&missing).await? {
            revisions.insert(id, self.revisions.share(id, revision));
        }
        Ok(revisions)
    }
}
