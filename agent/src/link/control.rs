//! The control stream: halts, policies and permits come down, acceptance and status go up.

#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use futures::{Stream, StreamExt, TryStreamExt, future::BoxFuture};
use shipshape_core::{
    permits::{self, Grant, Terms},
    sync::{self, Doubt, Order, Prerequisite},
};
use shipshape_proto::v1::{
    Answer, Commit, ControlResponse, HaltOrder, Heartbeat, Hello, Lane, PermitGrant, PermitRequest, Question, Refusal,
    SizingTrouble, control_request::Message as Up, control_response::Message as Down,
};
use shipshape_transport::{HEARTBEAT, SILENT_AFTER, trace};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tracing::Instrument;

use super::{
    Client, Link, RaisedGauge,
    reports::{Outbox, report_missing_pods, report_sizing_troubles, report_statuses},
    stream_ended,
};
use crate::{
    cluster::ApiError,
    executor::Absent,
    permits::Permits,
    policies::{Delivery, Policies},
};

const WAITING_REQUESTS: usize = 16;
const WAITING_COMMITS: usize = 64;
const WAITING_QUESTIONS: usize = 128;
const QUESTIONS_AT_ONCE: usize = 4;
/// No honest grant has a time beyond a minute, and a wild one must not overflow the clock.
const LONGEST_GRANTED_TIME: Duration = Duration::from_secs(60);

/// Each lane has one request out at a time, so its place here serves as the request's id.
const LANES: [(Lane, permits::Lane); 2] =
    [(Lane::Deletions, permits::Lane::Deletions), (Lane::PodChanges, permits::Lane::PodChanges)];

/// The parts of a leader that the hub deals with.
#[derive(Clone, Copy)]
pub struct Leader<'a> {
    pub policies: &'a Policies,
    pub permits: &'a Permits,
    pub absent_pods: &'a watch::Receiver<Absent>,
    /// It holds `None` until the leader has read the records of its trials.
    pub sizing_troubles: &'a watch::Receiver<Option<Vec<SizingTrouble>>>,
    pub answer: &'a (dyn Fn(Question) -> BoxFuture<'a, Answer> + Sync),
}

struct CommittedDelivery {
    delivery: Delivery,
    commit: Commit,
}

/// What needs the API server is handed on from `listen`, so that a halt never waits behind it.
struct Session<'a> {
    policies: &'a Policies,
    permits: &'a Permits,
    outbox: Outbox,
    commits: mpsc::Sender<CommittedDelivery>,
    questions: mpsc::Sender<Question>,
    halts: watch::Sender<HaltOrder>,
    /// A commit shows that the cluster needs no adoption, whatever an order that was read earlier says.
    has_received_commit: AtomicBool,
    /// The number of the last generation that this session has stored.
    committed: watch::Sender<Option<u64>>,
    /// Called when the hub says that it has a newer CA than this session's.
    hear_of_newer_ca: &'a (dyn Fn() + Sync),
}

impl Link {
    pub async fn control(&self, leader: Leader<'_>) -> Infallible {
        let session = async |client| {
            let result = self.control_session(client, leader).await;
            // With an expired certificate the agent can never hear from the hub again, not even of a halt or of its
            // own removal.
            if self.has_expired() {
                leader.policies.hear_doubt(Doubt::Refused);
            }
            leader.policies.go_on_alone();
            result
        };
        self.keep_stream("hold a session with the hub", session).await
    }

    async fn control_session(&self, mut client: Client, leader: Leader<'_>) -> Result<Infallible, Status> {
        let Leader { policies, permits, absent_pods, sizing_troubles, answer } = leader;
        let (sender, requests) = mpsc::channel(WAITING_REQUESTS);
        let (halts, halt_orders) = watch::channel(HaltOrder::default());
        let (commits, deliveries) = mpsc::channel(WAITING_COMMITS);
        let (questions, inbox) = mpsc::channel(WAITING_QUESTIONS);
        let pinned_ca = self.connection.borrow().as_ref().map(|connection| connection.ca_fingerprint);
        let hear_of_newer_ca = || {
            self.superseded_ca.send_replace(pinned_ca);
        };
        let session = Session {
            policies,
            permits,
            outbox: Outbox(sender),
            commits,
            questions,
            halts,
            has_received_commit: AtomicBool::new(false),
            committed: watch::Sender::new(None),
            hear_of_newer_ca: &hear_of_newer_ca,
        };
        let outbox = &session.outbox;
        let hello = Hello {
            agent_version: env!("CARGO_PKG_VERSION").into(),
            cluster_uid: self.cluster_uid.clone(),
            ca_fingerprint: pinned_ca.map(Vec::from).unwrap_or_default(),
            ..policies.open_session()
        };
        outbox.send(Up::Hello(hello)).await;
        let responses = unless_silent(client.control(ReceiverStream::new(requests))).await?.into_inner();

        let reply = async |question| outbox.send(Up::Answer(answer(question).await)).await;
        tracing::info!(hub = self.address, "connected");
        let _connected = RaisedGauge::new(&self.context.metrics.connected);
        tokio::select! {
            result = session.listen(responses) => result,
            result = session.store_halts(halt_orders) => result,
            result = session.store_commits(deliveries) => result,
            never = session.send_heartbeats() => Ok(never),
            never = report_statuses(outbox, policies.hub_view()) => Ok(never),
            never = session.request_permits() => Ok(never),
            never = report_missing_pods(outbox, absent_pods.clone()) => Ok(never),
            never = report_sizing_troubles(outbox, sizing_troubles.clone()) => Ok(never),
            () = ReceiverStream::new(inbox).for_each_concurrent(QUESTIONS_AT_ONCE, reply) => Err(stream_ended()),
        }
    }
}

async fn unless_silent<T>(receiving: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let received = tokio::time::timeout(SILENT_AFTER, receiving).await;
    received.unwrap_or_else(|_| Err(Status::deadline_exceeded("the hub has gone silent")))
}

fn terms_of(commit: &Commit) -> Terms {
    let is_budgeted = |lane: Lane| commit.budgeted().any(|budgeted| budgeted == lane);
    Terms {
        budgeted: LANES.into_iter().filter(|(lane, _)| is_budgeted(*lane)).map(|(_, lane)| lane).collect(),
        offline_rate: commit.offline_deletions_per_second,
        calendars: commit.calendars.clone(),
        max_due: commit.max_due,
    }
}

fn order_of(message: &HaltOrder) -> Order {
    Order {
        serial: message.serial,
        halt: Some(message.halt_id.clone()).filter(|id| !id.is_empty()),
        generation: message.generation,
        needs_adoption: message.needs_adoption,
    }
}

fn unstored(error: ApiError) -> Status {
    Status::internal(format!("cannot store what it sent: {error}"))
}

impl Session<'_> {
    async fn listen(
        &self,
        mut responses: impl Stream<Item = Result<ControlResponse, Status>> + Unpin,
    ) -> Result<Infallible, Status> {
        let mut delivery = Delivery::default();
        loop {
            let received = unless_silent(responses.try_next()).await?;
            match received.ok_or_else(stream_ended)?.message {
                Some(Down::Halt(order)) => self.receive_halt_order(order),
                Some(Down::Upsert(revision)) => delivery.upserts.push(revision),
                Some(Down::Removal(key)) => {
                    delivery.removals.insert(key);
                }
                Some(Down::Refusal(refusal)) => self.obey_refusal(refusal).await.map_err(unstored)?,
                Some(Down::Commit(commit)) => {
                    self.has_received_commit.store(true, Ordering::Relaxed);
                    let delivery = std::mem::take(&mut delivery);
                    let _ = self.commits.send(CommittedDelivery { delivery, commit }).await;
                }
                Some(Down::Permits(grant)) => self.receive_grant(grant),
                Some(Down::Question(question)) => self.queue_question(question).await,
                Some(Down::NewerCa(_)) => (self.hear_of_newer_ca)(),
                // `None` is a message that a later version has added.
                Some(Down::Heartbeat(_)) | None => {}
            }
        }
    }

    async fn queue_question(&self, question: Question) {
        let id = question.id;
        if self.questions.try_send(question).is_err() {
            let busy = Answer { id, error: "its agent is busy".into(), ..Answer::default() };
            self.outbox.send(Up::Answer(busy)).await;
        }
    }

    /// Whatever stops the cluster takes effect at once. A resume is left to `store_halts`.
    fn receive_halt_order(&self, order: HaltOrder) {
        if !order.halt_id.is_empty() && !self.permits.is_halted() {
            tracing::warn!("the hub has halted this cluster");
        }
        self.policies.hear_order(&order_of(&order), self.has_received_commit.load(Ordering::Relaxed));
        self.halts.send_replace(order);
    }

    async fn obey_refusal(&self, refusal: i32) -> Result<(), ApiError> {
        match Refusal::try_from(refusal) {
            Ok(Refusal::Removed) => self.policies.leave_fleet().await,
            Ok(Refusal::WrongIdentity | Refusal::Unspecified) | Err(_) => {
                self.policies.store_doubt(Doubt::Refused).await
            }
        }
    }

    async fn store_halts(&self, mut orders: watch::Receiver<HaltOrder>) -> Result<Infallible, Status> {
        let mut commits = self.committed.subscribe();
        loop {
            orders.changed().await.map_err(|_| stream_ended())?;
            let message = orders.borrow_and_update().clone();
            let order = order_of(&message);
            match self.policies.prerequisite(&order, self.has_received_commit.load(Ordering::Relaxed)) {
                Some(Prerequisite::Doubt(doubt)) => self.policies.store_doubt(doubt).await.map_err(unstored)?,
                Some(Prerequisite::Generation(number)) => {
                    let has_caught_up = async { commits.wait_for(|stored| *stored >= Some(number)).await.map(drop) };
                    tokio::select! {
                        _ = has_caught_up => {}
                        _ = orders.changed() => {
                            orders.mark_changed();
                            continue;
                        }
                    }
                }
                None => {}
            }
            let span = trace::continued(tracing::info_span!(target: trace::ONLY, "store halt"), &message.traceparent);
            self.policies.store_order(&order).instrument(span).await.map_err(unstored)?;
            self.outbox.send(Up::HaltConfirmed(order.serial)).await;
        }
    }

    async fn store_commits(&self, mut deliveries: mpsc::Receiver<CommittedDelivery>) -> Result<Infallible, Status> {
        while let Some(CommittedDelivery { delivery, commit }) = deliveries.recv().await {
            let terms = terms_of(&commit);
            let generation = commit.generation.unwrap_or_default();
            let stored = sync::Generation { number: generation.number, id: generation.id.clone() };
            let delivery = Delivery { cascades: commit.cascades, ..delivery };
            let span = trace::continued(tracing::info_span!(target: trace::ONLY, "accept"), &commit.traceparent);
            self.policies.accept(delivery, stored, terms).instrument(span).await.map_err(unstored)?;
            self.committed.send_replace(Some(generation.number));
            self.outbox.send(Up::Accepted(generation)).await;
        }
        Err(stream_ended())
    }

    async fn send_heartbeats(&self) -> Infallible {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            self.outbox.send(Up::Heartbeat(Heartbeat {})).await;
        }
    }

    async fn request_permits(&self) -> Infallible {
        self.permits.hang_up();
        loop {
            let (lane, wanted) = self.permits.next_request().await;
            let (wire_lane, _) = LANES[lane as usize];
            let request = PermitRequest {
                id: lane as u64,
                lane: wire_lane.into(),
                count: wanted.count,
                min_width_micros: wanted.min_width.as_micros() as u64,
                lead_micros: wanted.lead.as_micros() as u64,
            };
            self.outbox.send(Up::Permits(request)).await;
        }
    }

    fn receive_grant(&self, grant: PermitGrant) {
        let Some((_, lane)) = LANES.get(grant.id as usize) else { return };
        let duration = |micros: u64| Duration::from_micros(micros).min(LONGEST_GRANTED_TIME);
        let grant = Grant {
            offsets: grant.offsets_micros.into_iter().map(duration).collect(),
            width: duration(grant.width_micros),
            retry_after: duration(grant.retry_after_micros),
            in_line: None,
        };
        self.permits.receive(*lane, &grant);
    }
}
