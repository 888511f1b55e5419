//! One control session. The hub sends halts, policies, permits and questions, and the agent reports on them.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use shipshape_core::{
    permits::{self, Ask},
    placement::Difference,
    sync::Feed,
};
use shipshape_proto::v1::{self, control_request::Message as FromAgent, control_response::Message as ToAgent, *};
use shipshape_transport::{HEARTBEAT, SILENT_AFTER, error_chain, trace};
use tokio::sync::{Notify, mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tracing::Instrument;
use uuid::Uuid;

use super::{
    deliveries::Delivery,
    framing::Requests,
    identity::{self, Credential},
    shared::{Link, shutting_down},
};
use crate::{
    error::{CallError, CallResult},
    refusal::{Reason, Refusal},
    service::{Cluster, ClusterAsk, ClusterOrders, ClusterReport, Confirmation, Granted, NewSession, SessionId},
};

/// At shutdown, how long the agent gets to answer what it has been asked.
const LAST_ANSWERS: Duration = Duration::from_secs(20);
/// Agents are told of a new CA at random times, so that about 20 a second renew and reconnect on each replica.
const MOVE_SPREAD_PER_SESSION: Duration = Duration::from_millis(50);
/// The hub answers each of the agent's heartbeats, so that one wake-up serves for both. It sends its own after this long.
const UNPROMPTED_HEARTBEAT: Duration = HEARTBEAT.saturating_add(Duration::from_millis(500));
/// A halt's confirmation overtakes this many messages that wait to be stored, which is as many as open a session.
const WAITING_REPORTS: usize = 4;

/// A channel makes room for 32 items at a time, so each message is boxed.
type Outgoing = Result<Box<ControlResponse>, Status>;
type Incoming = Result<Box<FromAgent>, Status>;

/// A session spends nearly all of its life waiting. The futures that use the database are boxed to keep it small then.
struct Session {
    link: Arc<Link>,
    cluster: Cluster,
    credential: Credential,
    id: Uuid,
    /// How many questions the agent has been sent and has not answered.
    unanswered: watch::Sender<usize>,
    heartbeats: Notify,
    to_agent: mpsc::Sender<Outgoing>,
}

/// The part of a cluster's orders that decides what it is delivered.
#[derive(Clone, Copy, PartialEq)]
struct DeliveryVersion {
    generation: i64,
    needs_adoption: bool,
}

pub async fn start(
    link: Arc<Link>,
    credential: Credential,
    mut from_agent: Requests<ControlRequest>,
) -> Result<ReceiverStream<Outgoing>, Status> {
    let Some(FromAgent::Hello(hello)) = receive(&mut from_agent).await? else {
        return Err(Status::invalid_argument("a control stream must start with Hello"));
    };
    identity::check_cluster_uid(&hello.cluster_uid)?;
    let (to_agent, responses) = mpsc::channel(16);
    let is_retired = credential.is_retired();
    let found = link.batches.lookups.submit(credential.peer.as_ref().into()).await?;
    match Box::pin(identify(&link, &credential, found, is_retired, &hello.cluster_uid)).await {
        // The cluster was away for the whole rotation. It is served once it has renewed its certificate.
        Ok(_) if is_retired => {
            let _ = to_agent.try_send(outgoing(ToAgent::NewerCa(NewerCa {})));
            let _ = to_agent.try_send(Err(identity::retired()));
        }
        Ok(cluster) => {
            let unanswered = watch::Sender::new(0);
            let heartbeats = Notify::new();
            let session = Session { link, cluster, credential, id: Uuid::new_v4(), unanswered, heartbeats, to_agent };
            // The task ends with the stream, and shutdown waits for every stream.
            tokio::spawn(session.run(hello, from_agent));
        }
        // The agent must know that it is refused, and not merely out of contact, or it would go on with its policies.
        Err(CallError::Refused(denial)) if denial.reason == Reason::PermissionDenied => {
            let removal = Box::pin(link.service.was_removed(&credential.peer, &hello.cluster_uid));
            let was_removed = removal.await.map_err(CallError::from)?;
            let refusal = if was_removed { v1::Refusal::Removed } else { v1::Refusal::WrongIdentity };
            let _ = to_agent.try_send(outgoing(ToAgent::Refusal(refusal.into())));
            let _ = to_agent.try_send(Err(denial.into()));
        }
        Err(error) => return Err(error.into()),
    }
    Ok(ReceiverStream::new(responses))
}

fn outgoing(message: ToAgent) -> Outgoing {
    Ok(Box::new(ControlResponse { message: Some(message) }))
}

/// `found` is the cluster with the certificate's name and key, if there is one.
async fn identify(
    link: &Link,
    credential: &Credential,
    found: Option<Cluster>,
    is_retired: bool,
    cluster_uid: &str,
) -> CallResult<Cluster> {
    let peer = &credential.peer;
    let cluster = match found {
        Some(cluster) => cluster,
        // A retired CA cannot vouch for a cluster that the database does not know.
        None if is_retired => link.control_service.enrolled(peer).await?,
        None => link.control_service.recognise(peer, cluster_uid).await?,
    };
    if cluster_uid != cluster.uid {
        let message = format!("this identity belongs to another cluster, {}", cluster.name);
        return Err(Refusal::permission_denied(message).into());
    }
    Ok(cluster)
}

/// Returns `None` for a message that a later version has added.
async fn receive(from_agent: &mut Requests<ControlRequest>) -> Result<Option<FromAgent>, Status> {
    let received = tokio::time::timeout(SILENT_AFTER, from_agent.next()).await;
    let request = received.map_err(|_| Status::deadline_exceeded("the agent has gone silent"))??;
    let request = request.ok_or_else(|| Status::cancelled("the agent closed the stream"))?;
    Ok(request.message)
}

fn lane_message(lane: permits::Lane) -> Lane {
    match lane {
        permits::Lane::Deletions => Lane::Deletions,
        permits::Lane::PodChanges => Lane::PodChanges,
    }
}

fn fenced() -> Status {
    Status::aborted("the cluster was removed, a newer session has taken this one's place, or the hub lost its database")
}

impl Session {
    async fn run(self, hello: Hello, from_agent: Requests<ControlRequest>) {
        let Err(ending) = self.serve(hello, from_agent).await;
        tracing::info!(cluster = self.cluster.name, cause = error_chain(&ending), "a cluster has disconnected");
        self.link.sessions.forget(self.cluster.id, self.id);
        let _ = self.to_agent.try_send(Err(ending));
        // Until this is written, the cluster passes for connected.
        let session = SessionId { cluster_id: self.cluster.id, id: self.id };
        while self.link.batches.closings.submit(session).await.is_err() && !self.link.shutdown.is_cancelled() {
            tokio::time::sleep(HEARTBEAT).await;
        }
    }

    async fn serve(&self, hello: Hello, from_agent: Requests<ControlRequest>) -> Result<Infallible, Status> {
        let orders = Box::pin(self.open(&hello)).await?;
        tracing::info!(cluster = self.cluster.name, "a cluster has connected");
        // The halt goes before any commit, after which an agent that has just started begins to act.
        self.send(ToAgent::Halt(orders.halt_order())).await?;
        let orders = self.link.sessions.follow(orders);
        let pinned_ca = hello.ca_fingerprint.clone();
        let (reports, waiting_reports) = mpsc::channel(WAITING_REPORTS);
        tokio::select! {
            ended = self.pass_on_halts(orders.clone()) => ended,
            ended = self.send_heartbeats() => ended,
            ended = self.listen(from_agent, reports) => ended,
            ended = self.handle_each(waiting_reports) => ended,
            ended = self.keep_in_step(hello, orders) => ended,
            ended = self.lead_to_active_ca(&pinned_ca) => ended,
            lapse = self.credential.clone().lapsed() => Err(lapse),
            () = self.drained() => Err(shutting_down()),
        }
    }

    async fn open(&self, hello: &Hello) -> Result<ClusterOrders, Status> {
        let session = Arc::new(NewSession::greeted_by(hello, self.cluster.id, self.id));
        if let Some(orders) = self.link.batches.openings.submit(session).await? {
            return Ok(orders);
        }
        let replica = self.link.sessions.replica;
        Ok(self.link.control_service.open_session(self.cluster.id, self.id, replica, hello).await?)
    }

    /// Tells the agent as soon as a newer CA signs than the one that it pins.
    async fn lead_to_active_ca(&self, pinned: &[u8]) -> Result<Infallible, Status> {
        let authority = &self.credential.authority;
        // An agent that does not say which CA it pins could not move.
        if let Some(number) = authority.trust().number_of(pinned) {
            let _ = authority.watch().wait_for(|trust| trust.active().number > number).await.map(drop);
            let spread = MOVE_SPREAD_PER_SESSION * self.link.sessions.count() as u32;
            // A session's id is random.
            let share = f64::from(self.id.as_fields().0) / f64::from(u32::MAX);
            tokio::time::sleep(spread.mul_f64(share)).await;
            self.send(ToAgent::NewerCa(NewerCa {})).await?;
        }
        std::future::pending().await
    }

    /// Waits for shutdown, and then for the agent's last answers.
    async fn drained(&self) {
        self.link.shutdown.cancelled().await;
        let mut unanswered = self.unanswered.subscribe();
        let _ = tokio::time::timeout(LAST_ANSWERS, unanswered.wait_for(|count| *count == 0)).await;
    }

    /// This runs on its own, so that a halt never waits for policies to be read and sent.
    async fn pass_on_halts(&self, mut orders: watch::Receiver<ClusterOrders>) -> Result<Infallible, Status> {
        let mut sent_serial = orders.borrow().halt_serial;
        loop {
            let newer = orders.wait_for(|orders| orders.halt_serial > sent_serial).await.map_err(|_| fenced())?.clone();
            sent_serial = newer.halt_serial;
            self.send(ToAgent::Halt(newer.halt_order())).await?;
        }
    }

    async fn send(&self, message: ToAgent) -> Result<(), Status> {
        let sent = self.to_agent.send_timeout(outgoing(message), SILENT_AFTER).await;
        sent.map_err(|_| Status::cancelled("the agent has stopped reading"))
    }

    async fn send_heartbeats(&self) -> Result<Infallible, Status> {
        loop {
            self.send(ToAgent::Heartbeat(Heartbeat {})).await?;
            let _ = tokio::time::timeout(UNPROMPTED_HEARTBEAT, self.heartbeats.notified()).await;
        }
    }

    /// Stores the confirmations of halts, for which an operator waits. All else is queued, and so is the stream's end.
    async fn listen(
        &self,
        mut from_agent: Requests<ControlRequest>,
        reports: mpsc::Sender<Incoming>,
    ) -> Result<Infallible, Status> {
        loop {
            match receive(&mut from_agent).await {
                Ok(Some(FromAgent::HaltConfirmed(serial))) => {
                    let confirmation = Confirmation { cluster_id: self.cluster.id, serial: serial as i64 };
                    self.link.batches.confirmations.submit(confirmation).await?;
                }
                Ok(Some(FromAgent::Heartbeat(_))) => self.heartbeats.notify_one(),
                Ok(None) => {}
                Ok(Some(message)) => reports.send(Ok(Box::new(message))).await.map_err(|_| fenced())?,
                Err(ending) => {
                    let _ = reports.send(Err(ending)).await;
                    return std::future::pending().await;
                }
            }
        }
    }

    async fn handle_each(&self, mut reports: mpsc::Receiver<Incoming>) -> Result<Infallible, Status> {
        let opened_at = Instant::now();
        loop {
            let message = reports.recv().await.ok_or_else(fenced)??;
            Box::pin(self.handle(*message, opened_at)).await?;
        }
    }

    async fn handle(&self, message: FromAgent, opened_at: Instant) -> Result<(), Status> {
        let service = &self.link.control_service;
        let batches = &self.link.batches;
        let cluster_id = self.cluster.id;
        match message {
            FromAgent::Accepted(generation) => self.note_accepted(generation, opened_at).await?,
            FromAgent::Status(report) => {
                self.link.sessions.after_fan_out().await;
                batches.reports.submit(ClusterReport { cluster_id, report }).await?;
            }
            FromAgent::MissingPods(pods) if pods.items.is_empty() => batches.no_missing_pods.submit(cluster_id).await?,
            FromAgent::MissingPods(pods) => service.note_missing_pods(cluster_id, pods).await?,
            FromAgent::SizingTroubles(report) if report.items.is_empty() => {
                batches.no_sizing_troubles.submit(cluster_id).await?;
            }
            FromAgent::SizingTroubles(report) => service.note_sizing_troubles(cluster_id, report).await?,
            FromAgent::Permits(request) => self.grant(request).await?,
            FromAgent::Answer(answer) => {
                batches.answers.submit((cluster_id, answer)).await?;
                self.unanswered.send_modify(|count| *count = count.saturating_sub(1));
            }
            FromAgent::Hello(_) | FromAgent::Heartbeat(_) | FromAgent::HaltConfirmed(_) => {}
        }
        Ok(())
    }

    async fn note_accepted(&self, generation: Generation, opened_at: Instant) -> Result<(), Status> {
        let heard_at = Instant::now();
        self.link.sessions.after_fan_out().await;
        let put_off = heard_at.elapsed();
        let age_seconds = self.link.deliveries.note_accepted(self.cluster.id, generation).await?;
        // The age of a generation from before this session would measure an outage.
        if let Some(age_seconds) = age_seconds
            && age_seconds < opened_at.elapsed().as_secs_f64()
        {
            self.link.metrics.propagation.observe((age_seconds - put_off.as_secs_f64()).max(0.0));
        }
        Ok(())
    }

    async fn grant(&self, request: PermitRequest) -> Result<(), Status> {
        let lane = permits::Lane::ALL.into_iter().find(|lane| lane_message(*lane) == request.lane());
        let lane = lane.ok_or_else(|| Status::invalid_argument("permits were asked for in an unknown lane"))?;
        let ask = Ask {
            count: request.count,
            min_width: Duration::from_micros(request.min_width_micros),
            lead: Duration::from_micros(request.lead_micros),
        };
        let ask = ClusterAsk { cluster_id: self.cluster.id, ask };
        let Granted { grant, budgets } = self.link.batches.permits(lane).submit(ask).await?;
        self.link.metrics.note_permits(budgets, lane, grant.offsets.len() as u64);
        let micros = |duration: Duration| duration.as_micros() as u64;
        let message = PermitGrant {
            id: request.id,
            offsets_micros: grant.offsets.into_iter().map(micros).collect(),
            width_micros: micros(grant.width),
            retry_after_micros: micros(grant.retry_after),
        };
        self.send(ToAgent::Permits(message)).await
    }

    /// Sends whatever the agent lacks, now and after each change.
    async fn keep_in_step(
        &self,
        hello: Hello,
        mut orders: watch::Receiver<ClusterOrders>,
    ) -> Result<Infallible, Status> {
        let held = hello.held.into_iter().filter_map(|held| Some((Arc::new(held.key?), held.revision_id))).collect();
        let mut feed = Feed::new(held);
        // While a session holds its revisions, no other has to read them.
        let mut last_delivery = None;
        let mut delivered_version = None;
        loop {
            let ClusterOrders { generation, needs_adoption, request, .. } = *orders.borrow_and_update();
            let version = DeliveryVersion { generation, needs_adoption };
            if delivered_version != Some(version) {
                last_delivery = self.link.deliveries.load(self.cluster.id, last_delivery).await?;
                if let Some(delivery) = &last_delivery {
                    Box::pin(self.advance(&mut feed, delivery)).await?;
                    delivered_version = Some(version);
                } else {
                    let cluster = &self.cluster.name;
                    tracing::warn!(cluster, "its policies are from another database; see `shipshape cluster adopt`");
                    delivered_version = None;
                }
            }
            // At shutdown the questions are left for the replica that the agent goes to next.
            if request.is_some() && !self.link.shutdown.is_cancelled() {
                Box::pin(self.send_questions()).await?;
            }
            orders.changed().await.map_err(|_| fenced())?;
        }
    }

    async fn send_questions(&self) -> Result<(), Status> {
        for question in self.link.batches.questions.submit(self.cluster.id).await? {
            self.unanswered.send_modify(|count| *count += 1);
            self.send(ToAgent::Question(question)).await?;
        }
        Ok(())
    }

    /// Delivers the desired generation, unless the agent has been sent it already.
    async fn advance(&self, feed: &mut Feed<Arc<PolicyKey>>, delivery: &Delivery) -> Result<(), Status> {
        let Delivery { generation, traceparent, set } = delivery;
        let step = feed.advance(generation, set.ids.clone()).map_err(|error| Status::aborted(error.to_string()))?;
        let Some(difference) = step else { return Ok(()) };
        let span = trace::continued(tracing::info_span!("deliver", cluster = self.cluster.name), traceparent);
        self.deliver(difference, delivery).instrument(span).await
    }

    /// Sends the changed policies and the removals, and then the commit that puts them into effect.
    async fn deliver(&self, difference: Difference<Arc<PolicyKey>, String>, delivery: &Delivery) -> Result<(), Status> {
        let upserts = BTreeMap::from_iter(difference.upserts);
        for revision in &delivery.set.revisions {
            if upserts.contains_key(&revision.key) {
                self.send(ToAgent::Upsert(revision.message.clone())).await?;
            }
        }
        let removals = Vec::from_iter(difference.removals.into_iter().map(Arc::unwrap_or_clone));
        let cascades = self.link.control_service.cascades(self.cluster.id, &removals).await?;
        for key in removals {
            self.send(ToAgent::Removal(key)).await?;
        }
        self.send(ToAgent::Commit(commit(delivery, cascades))).await
    }
}

fn commit(delivery: &Delivery, cascades: Vec<PolicyKey>) -> Commit {
    let generation = &delivery.generation;
    let terms = &delivery.set.terms;
    let budgeted = permits::Lane::ALL.into_iter().filter(|lane| terms.budgeted.contains(lane));
    Commit {
        generation: Some(Generation { number: generation.number, id: generation.id.clone() }),
        budgeted: budgeted.map(|lane| lane_message(lane).into()).collect(),
        offline_deletions_per_second: terms.offline_rate,
        cascades,
        calendars: terms.calendars.clone(),
        max_due: terms.max_due,
        traceparent: trace::current(),
    }
}
