//! The reads and writes that the sessions of one replica share in order to keep their clusters in step.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use shipshape_proto::v1::Generation;
use tonic::Status;
use uuid::Uuid;

use super::batch::Batch;
use crate::service::{Assigned, Desired, Service};

/// What a cluster should have, with the revisions themselves.
pub struct Delivery {
    pub desired: Desired,
    pub revisions: Vec<Arc<Assigned>>,
}

pub struct Deliveries {
    loads: Batch<i32, Option<Delivery>>,
    acceptances: Batch<(i32, Generation), Option<f64>>,
}

impl Deliveries {
    pub fn new(service: &Service) -> Self {
        let loader = Arc::new(Loader { service: service.clone(), cache: Mutex::default() });
        let loads = Batch::new(move |cluster_ids: Vec<i32>| {
            let loader = loader.clone();
            async move { loader.load(&cluster_ids).await }
        });
        let acceptances = Batch::on(service, |service, accepted: Vec<(i32, Generation)>| async move {
            let ages = service.note_accepted(&accepted).await?;
            Ok(accepted.iter().map(|(cluster_id, _)| ages.get(cluster_id).copied()).collect())
        });
        Self { loads, acceptances }
    }

    /// Returns `None` if the cluster is gone, or must first be adopted.
    pub async fn load(&self, cluster_id: i32) -> Result<Option<Delivery>, Status> {
        self.loads.submit(cluster_id).await
    }

    /// Returns the generation's age in seconds, if the database knows it.
    pub async fn note_accepted(&self, cluster_id: i32, generation: Generation) -> Result<Option<f64>, Status> {
        self.acceptances.submit((cluster_id, generation)).await
    }
}

struct Loader {
    service: Service,
    /// The revisions that some session holds, by id.
    cache: Mutex<HashMap<Uuid, Weak<Assigned>>>,
}

impl Loader {
    async fn load(&self, cluster_ids: &[i32]) -> sqlx::Result<Vec<Option<Delivery>>> {
        let desired = self.service.desired(cluster_ids).await?;
        let revision_ids = desired.values().flat_map(|desired| &desired.revisions).copied().collect();
        let revisions = self.revisions(revision_ids).await?;
        let delivery = |cluster_id| desired.get(cluster_id).map(|desired| assemble(desired, &revisions)).transpose();
        cluster_ids.iter().map(delivery).collect()
    }

    /// Reads from the database only the revisions that no session holds.
    async fn revisions(&self, ids: HashSet<Uuid>) -> sqlx::Result<HashMap<Uuid, Arc<Assigned>>> {
        let mut revisions = HashMap::new();
        let mut missing = vec![];
        for id in ids {
            if let Some(revision) = self.cached(id) {
                revisions.insert(id, revision);
            } else {
                missing.push(id);
            }
        }
        if missing.is_empty() {
            return Ok(revisions);
        }
        for (id, revision) in self.service.revisions(&missing).await? {
            revisions.insert(id, Arc::new(revision));
        }
        let mut cache = self.cache.lock();
        cache.retain(|_, revision| revision.strong_count() > 0);
        cache.extend(revisions.iter().map(|(id, revision)| (*id, Arc::downgrade(revision))));
        Ok(revisions)
    }

    fn cached(&self, id: Uuid) -> Option<Arc<Assigned>> {
        self.cache.lock().get(&id)?.upgrade()
    }
}

/// Fails if a revision is missing, because leaving it out would withdraw it from the cluster.
fn assemble(desired: &Desired, loaded: &HashMap<Uuid, Arc<Assigned>>) -> sqlx::Result<Delivery> {
    let revisions = desired.revisions.iter().map(|id| loaded.get(id).cloned().ok_or(sqlx::Error::RowNotFound));
    Ok(Delivery { desired: desired.clone(), revisions: revisions.collect::<sqlx::Result<_>>()? })
}
