//! The advice stream. A leader describes its cluster on it; a standby only listens, for its webhook.

#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use futures::{Stream, TryStreamExt};
use shipshape_proto::v1::{AdviceRequest, AdviceResponse};
use tokio::{sync::mpsc, time::Instant};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Client, Link, stream_ended};
use crate::{
    advice_cache::AdviceCache,
    rightsizing::{Inventory, Reported},
};

const ANSWER_WITHIN: Duration = Duration::from_secs(60);
const LEAST_PAUSE: Duration = Duration::from_millis(500);
/// In a cluster that never stops changing, an exchange is followed by a pause this many times as long.
const PAUSE_PER_EXCHANGE: u32 = 10;
/// After this many of the cache's intervals with no news, the agent asks all the same, to keep its advice fresh. That lasts
/// for at least four.
const QUIET_INTERVALS: u32 = 3;

impl Link {
    pub async fn take_advice(&self, inventory: Option<&Inventory<'_>>) -> Infallible {
        self.keep_stream("get advice from the hub", |client| self.advice_session(client, inventory)).await
    }

    async fn advice_session(
        &self,
        mut client: Client,
        inventory: Option<&Inventory<'_>>,
    ) -> Result<Infallible, Status> {
        let (sender, requests) = mpsc::channel(1);
        let responses = client.advice(ReceiverStream::new(requests)).await?.into_inner();
        exchange(&self.context.advice, inventory, sender, responses).await
    }
}

/// Sends and receives side by side, so that a raise never waits for the cluster to be described.
async fn exchange(
    cache: &AdviceCache,
    inventory: Option<&Inventory<'_>>,
    requests: mpsc::Sender<AdviceRequest>,
    responses: impl Stream<Item = Result<AdviceResponse, Status>> + Unpin,
) -> Result<Infallible, Status> {
    let (answer_sender, answers) = mpsc::channel(1);
    let session = Session { cache, is_described: AtomicBool::new(false) };
    tokio::select! {
        result = session.receive(responses, answer_sender) => result,
        result = session.ask(inventory, requests, answers) => result,
    }
}

struct Session<'a> {
    cache: &'a AdviceCache,
    /// Whether the last request of the first description has been sent.
    is_described: AtomicBool,
}

/// What a request must know of the answer to the one before.
#[derive(Default)]
struct Answered {
    serial: i64,
    has_more: bool,
}

impl Session<'_> {
    async fn receive(
        &self,
        mut responses: impl Stream<Item = Result<AdviceResponse, Status>> + Unpin,
        answers: mpsc::Sender<Answered>,
    ) -> Result<Infallible, Status> {
        let mut received = vec![];
        let mut is_first = true;
        loop {
            let response = responses.try_next().await?.ok_or_else(stream_ended)?;
            let AdviceResponse { advice, serial, has_more, is_pushed } = response;
            received.extend(advice);
            // The first write replaces the cache, so it waits until the hub has answered all of the description.
            let is_advised = !is_first || (!is_pushed && self.is_described.load(Ordering::Relaxed));
            if is_advised && !has_more {
                self.cache.write(std::mem::take(&mut received), is_first);
                is_first = false;
            }
            if !is_pushed {
                let _ = answers.send(Answered { serial, has_more }).await;
            }
        }
    }

    async fn ask(
        &self,
        inventory: Option<&Inventory<'_>>,
        requests: mpsc::Sender<AdviceRequest>,
        mut answers: mpsc::Receiver<Answered>,
    ) -> Result<Infallible, Status> {
        let mut reported = Reported::default();
        let mut last = Answered::default();
        let mut ask_by = Instant::now();
        loop {
            let started = Instant::now();
            let changed = inventory.map(Inventory::changed);
            let news = match inventory {
                Some(inventory) => inventory.news(&mut reported).await,
                None => AdviceRequest::default(),
            };
            let ends_first_description = !reported.has_more && !self.is_described.swap(true, Ordering::Relaxed);
            let is_due = last.has_more || ends_first_description || Instant::now() >= ask_by;
            if is_due || news != AdviceRequest::default() {
                let kills = news.kills.clone();
                // If the stream has ended, its response says why.
                let _ = requests.send(AdviceRequest { after: last.serial, wants_pushes: true, ..news }).await;
                let answer = tokio::time::timeout(ANSWER_WITHIN, answers.recv()).await;
                last = answer.ok().flatten().ok_or_else(|| Status::deadline_exceeded("the hub did not answer"))?;
                ask_by = Instant::now() + QUIET_INTERVALS * self.cache.interval;
                if let Some(inventory) = inventory {
                    inventory.acknowledge(&kills);
                }
            }
            if last.has_more || reported.has_more {
                continue;
            }

            let pause = (PAUSE_PER_EXCHANGE * started.elapsed()).max(LEAST_PAUSE);
            let changed_and_rested = async {
                let Some(changed) = changed else { return std::future::pending().await };
                tokio::join!(changed, tokio::time::sleep(pause));
            };
            let look_again_by = ask_by.min(Instant::now() + self.cache.interval);
            let _ = tokio::time::timeout_at(look_again_by, changed_and_rested).await;
        }
    }
}
