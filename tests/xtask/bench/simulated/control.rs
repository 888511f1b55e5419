//! The control stream of a simulated agent. It accepts every policy, obeys halts, and acts only with a permit.

use std::{collections::BTreeMap, convert::Infallible, mem, time::Instant};

use anyhow::{Context, Result};
use shipshape_proto::v1::{
    Commit, ControlRequest, HaltOrder, Heartbeat, HeldPolicy, Hello, MissingPods, PermitGrant, PermitRequest,
    PolicyKey, PolicyRevision, PolicyStatus, SizingTroubles, StatusReport, control_request::Message as ToHub,
    control_response::Message as FromHub,
};
use shipshape_transport::HEARTBEAT;
use tokio::{sync::mpsc, time::MissedTickBehavior};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{
    SimulatedAgent,
    questions::{self, HELD_POLICY},
    state::{Action, Client, Halt},
};

/// These are what an agent asks for on a fast network.
const PERMIT_WIDTH_MICROS: u64 = 10_000;
const PERMIT_LEAD_MICROS: u64 = 50_000;

pub async fn run(mut client: Client, agent: &SimulatedAgent) -> Result<Infallible> {
    let (sender, requests) = mpsc::unbounded_channel();
    let mut session = Session { agent, sender, uncommitted: vec![], stage: Stage::Opening, awaits_permits: false };
    session.send(ToHub::Hello(hello(agent)));
    let mut responses = client.control(UnboundedReceiverStream::new(requests)).await?.into_inner();
    session.send(ToHub::SizingTroubles(SizingTroubles::default()));
    let mut missing_pods = Some(MissingPods::default());
    let mut heartbeats = tokio::time::interval_at(tokio::time::Instant::now() + HEARTBEAT, HEARTBEAT);
    heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            response = responses.message() => {
                if let Some(message) = response?.context("ended")?.message {
                    session.receive(message);
                }
            }
            _ = heartbeats.tick() => {
                session.send(ToHub::Heartbeat(Heartbeat {}));
                if let Some(report) = missing_pods.take() {
                    session.send(ToHub::MissingPods(report));
                }
                session.ask_for_permits();
            }
            () = agent.wakers.control.notified() => session.ask_for_permits(),
        }
    }
}

fn hello(agent: &SimulatedAgent) -> Hello {
    let state = agent.state.lock();
    let held =
        state.revision_ids.iter().map(|(key, id)| HeldPolicy { key: Some(key.clone()), revision_id: id.clone() });
    Hello {
        cluster_uid: agent.name.clone(),
        accepted: state.accepted.clone(),
        held: held.collect(),
        halt_id: state.halt.as_ref().map(|halt| halt.id.clone()).unwrap_or_default(),
        protocol_version: shipshape_transport::PROTOCOL_VERSION,
        ca_fingerprint: agent.ca_fingerprint.into(),
        ..Hello::default()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Opening,
    AwaitingCommit,
    Committed,
}

/// What lasts only as long as one stream.
struct Session<'a> {
    agent: &'a SimulatedAgent,
    sender: mpsc::UnboundedSender<ControlRequest>,
    uncommitted: Vec<PolicyRevision>,
    stage: Stage,
    awaits_permits: bool,
}

impl Session<'_> {
    /// A send fails only if the stream has ended, which the next read then shows.
    fn send(&self, message: ToHub) {
        let _ = self.sender.send(ControlRequest { message: Some(message) });
    }

    fn receive(&mut self, message: FromHub) {
        match message {
            FromHub::Halt(order) => self.obey(order),
            FromHub::Upsert(revision) => self.uncommitted.push(revision),
            FromHub::Removal(key) => {
                self.agent.state.lock().revision_ids.remove(&key);
            }
            FromHub::Commit(commit) => self.commit(commit),
            FromHub::Permits(grant) => self.act(&grant),
            FromHub::Question(question) => {
                self.send(ToHub::Answer(questions::answer(&question, self.agent.needs_attention)));
            }
            FromHub::Heartbeat(_) | FromHub::Refusal(_) | FromHub::NewerCa(_) => {}
        }
    }

    fn obey(&mut self, order: HaltOrder) {
        let now = Instant::now();
        let mut state = self.agent.state.lock();
        if self.stage == Stage::Opening {
            self.stage = Stage::AwaitingCommit;
            state.session_opened_at = Some(now);
        }
        let received_at = state.halt.as_ref().map_or(now, |halt| halt.received_at);
        state.halt = (!order.halt_id.is_empty()).then_some(Halt { id: order.halt_id, received_at });
        self.send(ToHub::HaltConfirmed(order.serial));
    }

    /// Takes on the uncommitted revisions. A stream's first report has every policy, and each later one has only those
    /// that changed.
    fn commit(&mut self, commit: Commit) {
        let now = Instant::now();
        let is_first = mem::replace(&mut self.stage, Stage::Committed) != Stage::Committed;
        let changed: BTreeMap<PolicyKey, String> = mem::take(&mut self.uncommitted)
            .into_iter()
            .map(|revision| (revision.key.unwrap_or_default(), revision.revision_id))
            .collect();

        let mut state = self.agent.state.lock();
        state.accepted = commit.generation.clone();
        state.revisions_received += changed.len();
        state.revision_ids.extend(changed.clone());
        if !changed.is_empty() {
            state.policies_changed_at = Some(now);
        }
        if is_first {
            state.policies_synced_at = Some(now);
        }

        let reported = if is_first { &state.revision_ids } else { &changed };
        let statuses = reported.iter().map(|(key, revision_id)| self.status(key, revision_id, 10)).collect();
        self.send(ToHub::Accepted(commit.generation.unwrap_or_default()));
        self.send(ToHub::Status(StatusReport { reset: is_first, changed: statuses, gone: vec![] }));
    }

    /// Asks for the first actions that are due, as far as they are of one lane.
    fn ask_for_permits(&mut self) {
        let state = self.agent.state.lock();
        let Some(lane) = state.due.front().map(|action| action.lane()) else { return };
        if self.awaits_permits || self.stage != Stage::Committed || state.halt.is_some() {
            return;
        }
        self.awaits_permits = true;
        self.send(ToHub::Permits(PermitRequest {
            id: lane as u64,
            lane: lane.into(),
            count: state.due.iter().take_while(|action| action.lane() == lane).count() as u32,
            min_width_micros: PERMIT_WIDTH_MICROS,
            lead_micros: PERMIT_LEAD_MICROS,
        }));
    }

    /// Uses each permit at once. If there is none, the agent asks again with its next heartbeat.
    fn act(&mut self, grant: &PermitGrant) {
        self.awaits_permits = false;
        let mut state = self.agent.state.lock();
        let count = grant.offsets_micros.len().min(state.due.len());
        let actions: Vec<Action> = state.due.drain(..count).collect();
        let Some(first) = actions.first() else { return };
        for action in &actions {
            state.act(*action);
        }
        match first {
            Action::Resize { .. } => self.agent.wakers.advice.notify_one(),
            Action::Deletion => {
                // A deletion changes the number of objects that its policy matches.
                let matched = state.deletion_ids.len() as u32;
                let status = state.revision_ids.first_key_value().map(|(key, id)| self.status(key, id, matched));
                self.send(ToHub::Status(StatusReport { changed: Vec::from_iter(status), ..StatusReport::default() }));
            }
        }
        self.agent.wakers.records.notify_one();
        self.agent.wakers.control.notify_one();
    }

    fn status(&self, key: &PolicyKey, revision_id: &str, matched: u32) -> PolicyStatus {
        let is_held = self.agent.needs_attention && key.name == HELD_POLICY;
        PolicyStatus {
            key: Some(key.clone()),
            revision_id: revision_id.into(),
            phase: if is_held { "Held" } else { "Active" }.into(),
            matched,
            ..PolicyStatus::default()
        }
    }
}
