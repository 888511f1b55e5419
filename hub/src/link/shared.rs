//! What all the agents' streams on one replica share.

use std::{sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{batches::Batches, deliveries::Deliveries, sessions::Sessions, uploads::RaiseLane};
use crate::{
    metrics::Metrics,
    pki::Peer,
    service::{Cluster, Service, Share},
};

/// Advising on a whole cluster is heavy, and so is storing its findings. Taking a few at a time leaves database
/// connections for the other uploads.
const INVENTORIES_AT_ONCE: usize = 6;
/// How many new advice streams may be sending their first inventory, or waiting for it to be stored. It is far more than
/// are stored at once, because a distant agent takes a second to send one.
const ADMISSIONS_AT_ONCE: usize = 256;

pub struct Link {
    /// For uploads and advice.
    pub(super) service: Service,
    /// For certificates, and for what a control session does by itself. It never waits behind uploads.
    pub(super) control_service: Service,
    pub(super) sessions: Arc<Sessions>,
    pub(super) batches: Batches,
    pub(super) deliveries: Deliveries,
    pub(super) inventories: Semaphore,
    pub(super) admissions: Arc<Semaphore>,
    pub(super) raises: RaiseLane,
    pub(super) metrics: Arc<Metrics>,
    pub(super) usage_retention: Duration,
    pub(super) shutdown: CancellationToken,
}

impl Link {
    pub fn new(
        service: Service,
        sessions: Arc<Sessions>,
        metrics: Arc<Metrics>,
        usage_retention: Duration,
        shutdown: CancellationToken,
    ) -> Self {
        Self {
            batches: Batches::new(&service, sessions.replica),
            deliveries: Deliveries::new(&service),
            control_service: service.within_share(Share::Control),
            service: service.within_share(Share::Uploads),
            sessions,
            inventories: Semaphore::new(INVENTORIES_AT_ONCE),
            admissions: Arc::new(Semaphore::new(ADMISSIONS_AT_ONCE)),
            raises: RaiseLane::default(),
            metrics,
            usage_retention,
            shutdown,
        }
    }

    /// Works as [`Service::enrolled`] does, in one statement with the other streams that ask.
    pub(super) async fn enrolled(&self, peer: &Peer) -> Result<Cluster, Status> {
        match self.batches.lookups.submit(peer.into()).await? {
            Some(cluster) => Ok(cluster),
            None => Ok(Box::pin(self.service.enrolled(peer)).await?),
        }
    }
}

pub(super) fn shutting_down() -> Status {
    Status::unavailable("the hub is shutting down")
}
