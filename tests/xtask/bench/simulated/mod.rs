//! An agent with no cluster. It enrols, and holds the leader's four streams over mutual TLS, at the leader's pace.

mod advice;
mod control;
mod inventory;
mod questions;
mod records;
mod sampling;
mod state;

use std::{
    convert::Infallible,
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use inventory::GOVERNED_ONE_IN;
use parking_lot::Mutex;
pub use questions::{HELD_POLICY, RETAINED_VOLUME};
pub use sampling::Round;
use sampling::Sampler;
use shipshape_proto::v1::{EnrolRequest, ReportSurveyRequest, UsageRequest, report_survey_request::Outcome};
use shipshape_transport::{JoinToken, connect_lazily, endpoint};
pub use state::State;
use state::{Action, Client, Wakers};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Endpoint, Identity};

/// A stream that has lasted this long resets the back-off.
pub const STABLE_AFTER: Duration = Duration::from_secs(20);
const NEEDS_ATTENTION_ONE_IN: usize = 100;

pub struct SimulatedAgent {
    name: String,
    endpoint: Endpoint,
    ca_fingerprint: [u8; 32],
    journal_id: String,
    /// Its cluster has a held policy and a retained volume.
    needs_attention: bool,
    /// Its cluster has this many workloads, with one container each.
    pub containers: usize,
    pub state: Mutex<State>,
    sampler: Mutex<Sampler>,
    wakers: Wakers,
}

/// A replica of the hub, and a connection to it that many enrolments share.
pub struct Replica {
    address: String,
    client: Client,
}

impl Replica {
    /// This must be called within the runtime.
    pub fn new(address: String, token: &JoinToken) -> Result<Self> {
        let client = Client::new(connect_lazily(endpoint(&address, token.ca_fingerprint, None)?));
        Ok(Self { address, client })
    }
}

impl SimulatedAgent {
    pub async fn enrol(replica: &Replica, token: &JoinToken, number: usize, containers: usize) -> Result<Self> {
        let name = format!("cluster-{number}");
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let csr_pem = rcgen::CertificateParams::default().serialize_request(&key)?.pem()?;
        let request =
            EnrolRequest { join_token: token.reveal(), csr_pem, cluster_uid: name.clone(), cluster_name: name.clone() };
        let enrolled = replica.client.clone().enrol(request).await?.into_inner();
        let identity = Identity::from_pem(enrolled.certificate_pem, key.serialize_pem());
        Ok(Self {
            name,
            endpoint: endpoint(&replica.address, token.ca_fingerprint, Some(identity))?,
            ca_fingerprint: token.ca_fingerprint,
            journal_id: uuid::Uuid::new_v4().to_string(),
            needs_attention: number.is_multiple_of(NEEDS_ATTENTION_ONE_IN),
            containers,
            state: Mutex::default(),
            sampler: Mutex::default(),
            wakers: Wakers::default(),
        })
    }

    /// The numbers of the workloads that the cluster has now.
    pub fn workloads(&self) -> Range<usize> {
        let first = self.state.lock().first_workload;
        first..first + self.containers
    }

    pub fn upload(&self, uploads: Vec<UsageRequest>) {
        self.state.lock().pending_usage.extend(uploads);
        self.wakers.usage.notify_one();
    }

    /// Takes a sample of each container, and uploads whatever an agent would not hold back.
    pub fn sample(&self, round: Round) {
        let workloads = self.workloads();
        let uploads = self.sampler.lock().sample(workloads, round);
        if !uploads.is_empty() {
            self.upload(uploads);
        }
    }

    pub fn survey(&self) {
        self.state.lock().has_pending_survey = true;
        self.wakers.survey.notify_one();
    }

    /// Puts deletions into the journal, as if they had been made before the benchmark.
    pub fn record_past_deletions(&self, count: usize) {
        let mut state = self.state.lock();
        for _ in 0..count {
            state.act(Action::Deletion);
        }
        self.wakers.records.notify_one();
    }

    /// Deletes an object, once the hub has permitted it.
    pub fn delete(&self) {
        self.state.lock().due.push_back(Action::Deletion);
        self.wakers.control.notify_one();
    }

    /// Resizes the pod of a workload that a policy governs, once the hub has permitted it.
    pub fn resize(&self) {
        let Range { start, end } = self.workloads();
        let governed = (start.next_multiple_of(GOVERNED_ONE_IN)..end).step_by(GOVERNED_ONE_IN);
        let Some(workload) = fastrand::choice(governed) else { return };
        self.state.lock().due.push_back(Action::Resize { workload });
        self.wakers.control.notify_one();
    }

    pub fn replace_oldest_workload(&self) {
        let workloads = self.workloads();
        let mut state = self.state.lock();
        state.first_workload += 1;
        state.changed_workloads.extend([workloads.start, workloads.end]);
        self.wakers.advice.notify_one();
    }

    /// Drops the connection, and makes a new one.
    pub fn reconnect(&self) {
        self.wakers.reconnect.notify_one();
    }

    pub async fn run(&self) -> Infallible {
        loop {
            let client = Client::new(connect_lazily(self.endpoint.clone())).max_decoding_message_size(usize::MAX);
            // Each stream is polled only when it is woken itself, which a `select!` over them all would not ensure.
            let streams = [
                keep_open(|| control::run(client.clone(), self)).boxed(),
                keep_open(|| records::run(client.clone(), self)).boxed(),
                keep_open(|| advice::run(client.clone(), self)).boxed(),
                keep_open(|| self.send_usage(client.clone())).boxed(),
                keep_open(|| self.send_surveys(client.clone())).boxed(),
            ];
            let mut streams = FuturesUnordered::from_iter(streams);
            tokio::select! {
                Some(never) = streams.next() => return never,
                () = self.wakers.reconnect.notified() => {}
            }
        }
    }

    /// Runs the usage stream. An upload stays pending until the hub has answered it.
    async fn send_usage(&self, mut client: Client) -> Result<Infallible> {
        let (sender, requests) = mpsc::unbounded_channel();
        let mut responses = client.usage(UnboundedReceiverStream::new(requests)).await?.into_inner();
        responses.message().await?.context("ended")?;
        loop {
            let next = self.state.lock().pending_usage.front().cloned();
            let Some(upload) = next else {
                self.wakers.usage.notified().await;
                continue;
            };
            sender.send(upload)?;
            responses.message().await?.context("ended")?;
            self.state.lock().pending_usage.pop_front();
        }
    }

    async fn send_surveys(&self, mut client: Client) -> Result<Infallible> {
        loop {
            while !self.state.lock().has_pending_survey {
                self.wakers.survey.notified().await;
            }
            let outcome = Outcome::Result(inventory::survey(self.workloads()));
            client.report_survey(ReportSurveyRequest { outcome: Some(outcome) }).await?;
            self.state.lock().has_pending_survey = false;
        }
    }
}

/// Opens a stream again whenever it ends, with a back-off like the agent's.
async fn keep_open<Stream: Future<Output = Result<Infallible>>>(run_stream: impl Fn() -> Stream) -> Infallible {
    let mut failures = 0;
    loop {
        let started = Instant::now();
        let Err(_) = run_stream().await;
        failures = if started.elapsed() > STABLE_AFTER { 0 } else { failures + 1 };
        let seconds = (0.2 * 2_f64.powi(failures)).min(4.0);
        let jitter = 1.0 + fastrand::f64();
        tokio::time::sleep(Duration::from_secs_f64(seconds * jitter)).await;
    }
}
