//! One advice stream. The hub answers each request, and pushes the advice that changes in between.

use std::{sync::Arc, time::Duration};

use futures::{Stream, stream};
use shipshape_proto::v1::{AdviceRequest, AdviceResponse};
use tokio::{
    sync::{OwnedSemaphorePermit, watch},
    time::{Instant, sleep_until},
};
use tonic::Status;

use super::{
    framing::Requests,
    shared::{Link, shutting_down},
};
use crate::{error::CallError, pki::Peer, service::NewestAdvice};

/// A stream that has sent no whole request by this time gives its admission to the next.
const FIRST_REQUEST_WITHIN: Duration = Duration::from_secs(5);

pub struct AdviceStream {
    link: Arc<Link>,
    peer: Arc<Peer>,
    requests: Requests<AdviceRequest>,
    changes: watch::Receiver<()>,
    /// The agent has been sent all advice up to this serial.
    sent_serial: i64,
    /// Whether the last response said that there was more. The agent then waits for another, even an empty one.
    owes_more: bool,
    wants_pushes: bool,
    /// It is held until the first request has been answered.
    admission: Option<OwnedSemaphorePermit>,
    admitted_at: Instant,
}

impl AdviceStream {
    /// Waits until the stream is admitted. An agent sends its inventory only once its call has been answered, so after a
    /// restart the fleet's inventories wait in the agents, and not in the hub's memory.
    pub async fn open(link: Arc<Link>, peer: Arc<Peer>, requests: Requests<AdviceRequest>) -> Result<Self, Status> {
        let cluster = link.enrolled(&peer).await?;
        let admission = link.shutdown.run_until_cancelled(link.admissions.clone().acquire_owned()).await;
        let admission = admission.and_then(Result::ok).ok_or_else(shutting_down)?;
        Ok(Self {
            changes: link.sessions.advisees.subscribe(cluster.id),
            link,
            peer,
            requests,
            sent_serial: 0,
            owes_more: false,
            wants_pushes: false,
            admission: Some(admission),
            admitted_at: Instant::now(),
        })
    }

    pub fn into_responses(self) -> impl Stream<Item = Result<AdviceResponse, Status>> {
        stream::try_unfold(self, |mut stream| async move {
            let response = stream.next_response().await?;
            stream.owes_more = response.as_ref().is_some_and(|response| response.has_more);
            Ok(response.map(|response| (response, stream)))
        })
    }

    /// The futures that use the database are boxed, so that a stream which waits is small.
    async fn next_response(&mut self) -> Result<Option<AdviceResponse>, Status> {
        loop {
            tokio::select! {
                request = self.requests.next() => {
                    let Some(request) = request? else { return Ok(None) };
                    let answer = Box::pin(self.answer(request)).await?;
                    self.admission = None;
                    return Ok(Some(answer));
                }
                changed = self.changes.changed(), if self.wants_pushes => {
                    changed.map_err(|_| database_lost())?;
                    let response = Box::pin(self.read_unsent()).await?;
                    if self.owes_more || !response.advice.is_empty() {
                        return Ok(Some(AdviceResponse { is_pushed: true, ..response }));
                    }
                }
                () = sleep_until(self.admitted_at + FIRST_REQUEST_WITHIN), if self.admission.is_some() => {
                    self.admission = None;
                }
                () = self.link.shutdown.cancelled() => return Ok(None),
            }
        }
    }

    /// Stores the changes to the cluster's inventory, and returns the advice that its agent lacks.
    async fn answer(&mut self, request: AdviceRequest) -> Result<AdviceResponse, Status> {
        self.wants_pushes = request.wants_pushes;
        self.sent_serial = self.sent_serial.max(request.after);
        // This comes first: once the replica listens, the channel shows what changed before it did.
        let is_listening = self.link.sessions.advisees.is_listening();
        let has_changed = self.changes.has_changed().map_err(|_| database_lost())?;
        let no_news = AdviceRequest { after: request.after, wants_pushes: request.wants_pushes, ..Default::default() };
        if request == no_news {
            let is_current = is_listening && !has_changed;
            return if is_current { Ok(self.nothing_new()) } else { self.read_unsent().await };
        }

        let link = self.link.clone();
        let _turn = link.inventories.acquire().await;
        let NewestAdvice { cluster_id, .. } = self.look_up().await?;
        let now = jiff::Timestamp::now().as_second();
        link.service.note_inventory(cluster_id, &request, now, link.usage_retention).await.map_err(CallError::from)?;
        self.read_advice(cluster_id).await
    }

    async fn read_unsent(&mut self) -> Result<AdviceResponse, Status> {
        let NewestAdvice { cluster_id, serial } = self.look_up().await?;
        if serial == self.sent_serial { Ok(self.nothing_new()) } else { self.read_advice(cluster_id).await }
    }

    /// Fails if the cluster has been removed, or has another key. Any later change wakes the stream again.
    async fn look_up(&mut self) -> Result<NewestAdvice, Status> {
        self.changes.mark_unchanged();
        let newest = self.link.service.newest_advice(&self.peer).await?;
        // A restored database lacks what the agent has sent since the backup, and the agent sends only changes.
        if newest.serial < self.sent_serial {
            return Err(Status::aborted("the hub's database has gone back in time"));
        }
        Ok(newest)
    }

    async fn read_advice(&mut self, cluster_id: i32) -> Result<AdviceResponse, Status> {
        let response = self.link.service.advice_after(cluster_id, self.sent_serial).await?;
        self.sent_serial = response.serial;
        if response.has_more {
            self.changes.mark_changed();
        }
        Ok(response)
    }

    fn nothing_new(&self) -> AdviceResponse {
        AdviceResponse { serial: self.sent_serial, ..AdviceResponse::default() }
    }
}

fn database_lost() -> Status {
    Status::aborted("the hub lost its database")
}
