//! The statements that every session of a replica needs at once, when the fleet reconnects, is halted or gets a policy.

use std::sync::Arc;

use super::batch::Batch;
use crate::service::{ClaimedKey, Cluster, ClusterOrders, ClusterReport, Confirmation, NewSession, Service, SessionId};

pub struct Batches {
    /// The answer is `None` if no cluster has that name and key.
    pub lookups: Batch<ClaimedKey, Option<Cluster>>,
    /// The answer is `None` if the session needs [`Service::open_session`].
    pub openings: Batch<Arc<NewSession>, Option<ClusterOrders>>,
    pub closings: Batch<SessionId, ()>,
    pub confirmations: Batch<Confirmation, ()>,
    pub reports: Batch<ClusterReport, ()>,
}

impl Batches {
    pub fn new(service: &Service, replica: i32) -> Self {
        Self {
            lookups: Batch::on(service, |service, keys| async move { service.find_enrolled(&keys).await }),
            openings: Batch::on(service, move |service, sessions: Vec<Arc<NewSession>>| async move {
                let sessions: Vec<&NewSession> = sessions.iter().map(Arc::as_ref).collect();
                service.open_routine_sessions(replica, &sessions).await
            }),
            closings: Batch::on(service, |service, sessions| async move {
                service.close_sessions(&sessions).await?;
                Ok(vec![(); sessions.len()])
            }),
            confirmations: Batch::on(service, |service, confirmations| async move {
                service.note_halts_confirmed(&confirmations).await?;
                Ok(vec![(); confirmations.len()])
            }),
            reports: Batch::on(service, |service, reports| async move {
                service.note_reports(&reports).await?;
                Ok(vec![(); reports.len()])
            }),
        }
    }
}
