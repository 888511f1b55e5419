//! The statements that every session of a replica needs at once, when the fleet reconnects, is halted or gets a policy.

use std::sync::Arc;

use shipshape_core::permits::Lane;
use shipshape_proto::v1::{Answer, Question};

use super::batch::Batch;
use crate::service::{
    ClaimedKey, Cluster, ClusterAsk, ClusterOrders, ClusterReport, Confirmation, Granted, NewSession, Service,
    SessionId, Share,
};

pub struct Batches {
    /// The answer is `None` if no cluster has that name and key.
    pub lookups: Batch<ClaimedKey, Option<Cluster>>,
    /// The answer is `None` if the session needs [`Service::open_session`].
    pub openings: Batch<Arc<NewSession>, Option<ClusterOrders>>,
    pub closings: Batch<SessionId, ()>,
    pub confirmations: Batch<Confirmation, ()>,
    pub reports: Batch<ClusterReport, ()>,
    deletion_permits: Batch<ClusterAsk, Granted>,
    pod_change_permits: Batch<ClusterAsk, Granted>,
    /// These go by the cluster's id.
    pub questions: Batch<i32, Vec<Question>>,
    pub answers: Batch<(i32, Answer), ()>,
    pub no_missing_pods: Batch<i32, ()>,
    pub no_sizing_troubles: Batch<i32, ()>,
}

impl Batches {
    pub fn new(service: &Service, replica: i32) -> Self {
        let control_service = service.within_share(Share::Control);
        let permits = |lane: Lane| {
            Batch::on(&control_service, move |service, asks: Vec<ClusterAsk>| async move {
                service.grant_each(lane, &asks).await
            })
        };
        Self {
            deletion_permits: permits(Lane::Deletions),
            pod_change_permits: permits(Lane::PodChanges),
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
            no_missing_pods: Batch::on(service, |service, ids: Vec<i32>| async move {
                service.clear_missing_pods(&ids).await?;
                Ok(vec![(); ids.len()])
            }),
            no_sizing_troubles: Batch::on(service, |service, ids: Vec<i32>| async move {
                service.clear_sizing_troubles(&ids).await?;
                Ok(vec![(); ids.len()])
            }),
            questions: Batch::on(
                service,
                |service, ids: Vec<i32>| async move { service.take_questions_of(&ids).await },
            ),
            answers: Batch::on(service, |service, answers: Vec<(i32, Answer)>| async move {
                let outputs = vec![(); answers.len()];
                service.note_answers(answers).await?;
                Ok(outputs)
            }),
            reports: Batch::on(service, |service, reports| async move {
                service.note_reports(&reports).await?;
                Ok(vec![(); reports.len()])
            }),
        }
    }

    pub fn permits(&self, lane: Lane) -> &Batch<ClusterAsk, Granted> {
        match lane {
            Lane::Deletions => &self.deletion_permits,
            Lane::PodChanges => &self.pod_change_permits,
        }
    }
}
