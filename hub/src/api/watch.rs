//! The Watch call: a stream of what is stored. It polls the database, so it has what came through any replica.

use std::{collections::HashMap, sync::Arc, time::Duration};

use shipshape_proto::v1::{Cluster, Query, WatchRequest, WatchResponse};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::{
    access::Caller,
    error::{CallError, CallResult},
    service::{Between, Moment, Page, Service},
};

const METHOD: &str = "Watch";
const MOST_STREAMS: usize = 64;
const PAGE_SIZE: usize = 1000;

const POLL_EVERY: Duration = Duration::from_millis(500);
/// After this many polls with no news, a bookmark is sent, so that proxies keep the stream and its token stays recent.
const POLLS_BETWEEN_BOOKMARKS: u32 = 30;
const READ_WITHIN: Duration = Duration::from_secs(60);

pub type Events = ReceiverStream<Result<WatchResponse, Status>>;

/// Opens this replica's watches, and limits their number.
#[derive(Clone)]
pub struct Watches {
    service: Service,
    slots: Arc<Semaphore>,
    shutdown: CancellationToken,
}

impl Watches {
    pub fn new(service: Service, shutdown: CancellationToken) -> Self {
        Self { service, slots: Arc::new(Semaphore::new(MOST_STREAMS)), shutdown }
    }

    pub fn count(&self) -> usize {
        MOST_STREAMS - self.slots.available_permits()
    }

    pub async fn open(&self, request: WatchRequest, caller: &Caller) -> Result<Events, Status> {
        let listings = Listing::parse_all(&request.listings)?;
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!("the hub is at its limit of {MOST_STREAMS} watches; try again"))
        })?;
        let now = self.service.moment().await.map_err(CallError::from)?;
        let since = match request.resume_token.as_str() {
            "" => now.clone(),
            given => parse_resume_token(given)
                .ok_or_else(|| Status::invalid_argument("resume_token is not one that a watch gave"))?,
        };
        let (sender, events) = mpsc::channel(2);
        let mut watch = Watch {
            service: self.service.clone(),
            caller: caller.clone(),
            listings,
            query: Query {
                page_size: PAGE_SIZE as u32,
                page_token: String::new(),
                ..request.query.unwrap_or_default()
            },
            since: now.clone(),
            clusters: None,
            sender,
            _slot: slot,
        };
        // Between a moment and itself there is nothing to send, but this makes a bad filter fail the call.
        watch.poll(now).await?;
        watch.since = since;
        tokio::spawn(watch.run(self.shutdown.clone()));
        Ok(ReceiverStream::new(events))
    }
}

#[derive(Clone, Copy)]
enum Listing {
    Deletions,
    Changes,
    Policies,
    Clusters,
}

impl Listing {
    const ALL: [Self; 4] = [Self::Deletions, Self::Changes, Self::Policies, Self::Clusters];

    fn as_str(self) -> &'static str {
        match self {
            Self::Deletions => "deletions",
            Self::Changes => "changes",
            Self::Policies => "policies",
            Self::Clusters => "clusters",
        }
    }

    fn parse(name: &str) -> Result<Self, Status> {
        Self::ALL.into_iter().find(|listing| listing.as_str() == name).ok_or_else(|| {
            let known = Self::ALL.map(Self::as_str).join(", ");
            Status::invalid_argument(format!("{name:?} cannot be watched; use {known}"))
        })
    }

    /// A request that names no listing means all of them.
    fn parse_all(names: &[String]) -> Result<Vec<Self>, Status> {
        if names.is_empty() {
            return Ok(Self::ALL.to_vec());
        }
        names.iter().map(|name| Self::parse(name)).collect()
    }
}

/// The part of a cluster whose changes are sent.
#[derive(PartialEq)]
struct WatchedState {
    state: String,
    halted: bool,
}

impl WatchedState {
    fn of(cluster: &Cluster) -> Self {
        Self { state: cluster.state.clone(), halted: cluster.halted }
    }

    fn matches(&self, filter: &str) -> bool {
        filter.is_empty() || filter == self.state || (self.halted && filter == "Halted")
    }
}

fn resume_token(Moment { snapshot, seconds }: &Moment) -> String {
    format!("{seconds}/{snapshot}")
}

fn parse_resume_token(token: &str) -> Option<Moment> {
    let (seconds, snapshot) = token.split_once('/')?;
    let seconds: f64 = seconds.parse().ok()?;
    let is_valid = (0.0..1e11).contains(&seconds) && is_snapshot(snapshot);
    is_valid.then(|| Moment { snapshot: snapshot.into(), seconds })
}

/// PostgreSQL writes a snapshot as `first:last:id,id`, with the open transactions' ids in order and between the two.
fn is_snapshot(text: &str) -> bool {
    let parts: Vec<&str> = text.split(':').collect();
    let [first, last, open] = parts[..] else { return false };
    let ids = [first].into_iter().chain(open.split_terminator(',')).chain([last]);
    let ids: Result<Vec<u64>, _> = ids.map(str::parse).collect();
    ids.is_ok_and(|ids| ids.is_sorted() && ids[0] > 0)
}

struct Watch {
    service: Service,
    /// As they were when the watch began. Only their credential is used.
    caller: Caller,
    listings: Vec<Listing>,
    query: Query,
    /// Everything up to this moment has been sent.
    since: Moment,
    /// Each cluster's state at the last poll, by name. `None` before the first poll.
    clusters: Option<HashMap<String, WatchedState>>,
    sender: mpsc::Sender<Result<WatchResponse, Status>>,
    _slot: OwnedSemaphorePermit,
}

impl Watch {
    /// Runs until the client goes. If the stream ends for another reason, the client is sent that reason.
    async fn run(mut self, shutdown: CancellationToken) {
        let sender = self.sender.clone();
        let ending = tokio::select! {
            Err(status) = self.keep_polling() => status,
            () = shutdown.cancelled() => Status::unavailable("the hub is shutting down"),
            () = sender.closed() => return,
        };
        let _ = sender.send_timeout(Err(ending), POLL_EVERY).await;
    }

    /// A bookmark is sent first, after each poll that had news, and now and then while there is none.
    async fn keep_polling(&mut self) -> Result<(), Status> {
        loop {
            self.send(WatchResponse { resume_token: resume_token(&self.since), ..WatchResponse::default() }).await?;
            for _ in 0..POLLS_BETWEEN_BOOKMARKS {
                tokio::time::sleep(POLL_EVERY).await;
                let now = self.service.moment().await.map_err(CallError::from)?;
                let has_sent = self.poll(now).await?;
                if has_sent {
                    break;
                }
            }
        }
    }

    /// Sends the response unless it is empty, and returns whether it was sent.
    async fn send(&self, response: WatchResponse) -> Result<bool, Status> {
        if response == WatchResponse::default() {
            return Ok(false);
        }
        let sent = self.sender.send_timeout(Ok(response), READ_WITHIN).await;
        sent.map(|()| true).or(Err(Status::unavailable("the client has stopped reading")))
    }

    /// Checks the credential and its bindings anew, and returns the page of the first grant that allows the filter.
    async fn first_page(&self) -> CallResult<Page> {
        let caller = self.service.caller_again(&self.caller, METHOD).await?;
        let mut callers = caller.for_method(METHOD)?.into_iter();
        let widest = callers.next().unwrap_or(caller);
        let mut page = self.service.page(Some(self.query.clone()), &widest).await;
        for caller in callers {
            if !matches!(page, Err(CallError::Refused(_))) {
                break;
            }
            page = self.service.page(Some(self.query.clone()), &caller).await;
        }
        page
    }

    /// Sends what has been stored since the last poll, and returns whether there was any.
    async fn poll(&mut self, now: Moment) -> Result<bool, Status> {
        let mut first_page = self.first_page().await?;
        let since = std::mem::replace(&mut self.since, now.clone());
        first_page.between = Some(Between { start: since, end: now });
        let mut has_sent = false;
        let mut clusters = HashMap::new();
        for listing in &self.listings {
            let page = first_page.clone();
            has_sent |= match listing {
                Listing::Deletions => self.send_deletions(page).await?,
                Listing::Changes => self.send_changes(page).await?,
                Listing::Policies => self.send_policies(page).await?,
                Listing::Clusters => self.send_clusters(page, &mut clusters).await?,
            };
        }
        self.clusters = Some(clusters);
        Ok(has_sent)
    }

    async fn send_deletions(&self, mut page: Page) -> Result<bool, Status> {
        let mut has_sent = false;
        loop {
            let mut found = self.service.deletions(&page).await?;
            found.items.reverse();
            has_sent |= self.send(WatchResponse { deletions: found.items, ..WatchResponse::default() }).await?;
            if found.next_page_token.is_empty() {
                return Ok(has_sent);
            }
            page.token = found.next_page_token;
        }
    }

    async fn send_changes(&self, mut page: Page) -> Result<bool, Status> {
        let mut has_sent = false;
        loop {
            let mut found = self.service.changes(&page).await?;
            found.items.reverse();
            has_sent |= self.send(WatchResponse { changes: found.items, ..WatchResponse::default() }).await?;
            if found.next_page_token.is_empty() {
                return Ok(has_sent);
            }
            page.token = found.next_page_token;
        }
    }

    async fn send_policies(&self, page: Page) -> Result<bool, Status> {
        let mut has_sent = false;
        for policies in self.service.changed_statuses(&page).await?.chunks(PAGE_SIZE) {
            has_sent |= self.send(WatchResponse { policies: policies.into(), ..WatchResponse::default() }).await?;
        }
        Ok(has_sent)
    }

    /// Notes every cluster's state in `states`, for the next poll to compare with.
    async fn send_clusters(&self, mut page: Page, states: &mut HashMap<String, WatchedState>) -> Result<bool, Status> {
        // The first poll is what checks the filter.
        if self.clusters.is_none() {
            self.service.clusters(&page).await?;
        }
        // A cluster that leaves the wanted state is news too.
        page.state = None;
        let mut has_sent = false;
        loop {
            let mut found = self.service.clusters(&page).await?;
            states.extend(found.items.iter().map(|cluster| (cluster.name.clone(), WatchedState::of(cluster))));
            found.items.retain(|cluster| self.is_news(cluster));
            has_sent |= self.send(WatchResponse { clusters: found.items, ..WatchResponse::default() }).await?;
            if found.next_page_token.is_empty() {
                return Ok(has_sent);
            }
            page.token = found.next_page_token;
        }
    }

    /// Whether the cluster has changed since the last poll, and matches the filter now or did then.
    fn is_news(&self, cluster: &Cluster) -> bool {
        let Some(last_poll) = &self.clusters else { return false };
        let before = last_poll.get(&cluster.name);
        let now = WatchedState::of(cluster);
        let is_wanted = |state: &WatchedState| state.matches(&self.query.state);
        before != Some(&now) && (is_wanted(&now) || before.is_some_and(is_wanted))
    }
}
