//! The watch requests that follow one list, each resumed where the last one ended, and what they prove.
//!
//! Every request asks the server to end it at a set time, so one that outlives that time has gone silent. While proof
//! is wanted, requests last one second. The observers then have every change up to a moment if
//!
//! - a request that was sent at that moment runs its time and ends with no event, or
//! - an event arrives whose resourceVersion is no older than the one that the collection had at that moment.
//!
//! A request that ends after some events proves nothing by itself, because the server may have had more to send.
//! Bookmarks cannot serve either: a server need not send any, and sends none while a kind's version stands still.

use std::time::Duration;

use futures::AsyncBufReadExt;
use kube::core::Status;
use shipshape_core::object::{WatchEvent, WatchEventType};
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Api, ApiError,
    client::{Connection, Connections},
    health::{Health, LONGEST_VALIDITY},
    list::{Detail, TimeSlice},
    observers::Observers,
    paths::{escape, with_query},
};

const SHORT_WATCH: Duration = Duration::from_secs(1);
/// A request that ends sooner than this was cut off.
const SHORTEST_LIFE: Duration = Duration::from_millis(900);
/// A long request lasts up to half as long again, so that the watches do not all renew together.
const LONG_WATCH_SECONDS: u64 = 60;
/// How late the server may be. A probe gets longer, since its failure is reported.
const GRACE: Duration = Duration::from_secs(3);
const GRACE_OF_PROBE: Duration = Duration::from_secs(5);
/// A kind that has had an event within this time is expected to have more.
const BUSY_FOR: Duration = Duration::from_secs(30);
const PAUSE_BEFORE_PROBE: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub(super) enum WatchError {
    #[error("the watch has gone silent; something between the agent and the API server may be dropping it")]
    Silent,
    #[error("the watch was closed as soon as it began")]
    CutOff,
    /// The server may not have the changes since the last one that was seen.
    #[error("the watch has expired")]
    Expired,
    #[error(transparent)]
    Api(ApiError),
}

impl WatchError {
    /// How long the server asked the agent to wait.
    pub fn retry_after(&self) -> Duration {
        match self {
            Self::Api(error) => error.retry_after,
            Self::Silent | Self::CutOff | Self::Expired => Duration::ZERO,
        }
    }
}

impl From<ApiError> for WatchError {
    fn from(error: ApiError) -> Self {
        if error.is_expired() { Self::Expired } else { Self::Api(error) }
    }
}

/// The resourceVersion that the collection had at some moment.
struct Milestone {
    at: Instant,
    version: u128,
}

/// What is watched, and how.
pub(super) struct Source {
    /// The path, with any selector.
    pub collection: String,
    pub detail: Detail,
    pub connections: Connections,
}

pub(super) struct WatchStream<'a> {
    api: &'a Api,
    source: &'a Source,
    observers: &'a Observers,
    health: &'a Health,
    connection: Connection,
    /// The observers have every change up to this one.
    version: String,
    last_event: Option<Instant>,
    /// The milestones that the watch has yet to reach, the oldest first.
    milestones: Vec<Milestone>,
}

impl<'a> WatchStream<'a> {
    pub fn new(
        api: &'a Api,
        source: &'a Source,
        observers: &'a Observers,
        health: &'a Health,
        version: String,
    ) -> Self {
        Self {
            api,
            source,
            observers,
            health,
            connection: source.connections.take(),
            version,
            last_event: None,
            milestones: vec![],
        }
    }

    /// Follows the kind until a request fails. If the next one works, the failure is not worth reporting.
    pub async fn follow(&mut self) -> WatchError {
        let error = loop {
            if let Err(error) = self.next_request().await {
                break error;
            }
        };
        if matches!(error, WatchError::Expired) || error.retry_after() > GRACE {
            return error;
        }
        tracing::debug!(%error, "replacing the watch of {}", self.source.collection);
        tokio::time::sleep(error.retry_after().max(PAUSE_BEFORE_PROBE)).await;
        self.probe().await
    }

    /// Tries a short request on a new connection. Even if that works, a list must follow: the server may have been
    /// restored from a backup meanwhile, and would then wait in silence for a resourceVersion that it has yet to reach.
    pub async fn probe(&mut self) -> WatchError {
        self.source.connections.retire(&self.connection);
        self.connection = self.source.connections.take();
        self.milestones.clear();
        match self.watch_for(SHORT_WATCH, GRACE_OF_PROBE).await {
            Ok(()) => WatchError::Expired,
            Err(error) => error,
        }
    }

    async fn next_request(&mut self) -> Result<(), WatchError> {
        let health = self.health;
        if health.is_wanted() {
            return self.watch_briefly().await;
        }
        let (_, random) = uuid::Uuid::new_v4().as_u64_pair();
        let jitter = random % (LONG_WATCH_SECONDS / 2);
        tokio::select! {
            result = self.watch_for(Duration::from_secs(LONG_WATCH_SECONDS + jitter), GRACE) => result,
            () = health.wanted() => Ok(()),
        }
    }

    async fn watch_briefly(&mut self) -> Result<(), WatchError> {
        if self.last_event.is_some_and(|at| at.elapsed() < BUSY_FOR) {
            self.set_milestone().await?;
        }
        let sent = Instant::now();
        self.watch_for(SHORT_WATCH, GRACE).await?;
        if self.last_event.is_none_or(|at| at < sent) {
            self.health.proved(sent);
        }
        Ok(())
    }

    /// An aggregated API's versions need not be numbers. Then only a quiet second proves its watch.
    async fn set_milestone(&mut self) -> Result<(), WatchError> {
        let at = Instant::now();
        let request = timeout(GRACE, self.api.latest_version(&self.source.collection, &self.connection));
        let latest = request.await.map_err(|_| WatchError::Silent)??;
        self.milestones.retain(|milestone| milestone.at.elapsed() < LONGEST_VALIDITY);
        if let Ok(version) = latest.parse() {
            self.milestones.push(Milestone { at, version });
        }
        self.pass_milestones();
        Ok(())
    }

    /// Each milestone that the watch has reached proves it current up to the moment of that milestone.
    fn pass_milestones(&mut self) {
        let Ok(reached) = self.version.parse::<u128>() else { return };
        let passed = self.milestones.iter().take_while(|milestone| milestone.version <= reached).count();
        if let Some(latest) = self.milestones.drain(..passed).next_back() {
            self.health.proved(latest.at);
        }
    }

    /// Makes one watch request that the server is to end after `span`, and delivers its events.
    async fn watch_for(&mut self, span: Duration, grace: Duration) -> Result<(), WatchError> {
        let query = format!(
            "watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
            span.as_secs(),
            escape(&self.version)
        );
        let path = with_query(&self.source.collection, &query);
        let sent = Instant::now();
        let accepted = self.source.detail.accepted_events();
        let opening = timeout(SHORT_WATCH + grace, self.api.open(&path, accepted, Some(&self.connection)));
        let mut body = opening.await.map_err(|_| WatchError::Silent)??;
        let mut time_slice = TimeSlice::begin();
        loop {
            // A watch whose events are still arriving after its end has not gone silent.
            let deadline = (sent + span).max(Instant::now()) + grace;
            let mut line = vec![];
            let read = timeout_at(deadline, body.read_until(b'\n', &mut line)).await.map_err(|_| WatchError::Silent)?;
            if read.map_err(ApiError::from)? == 0 {
                return if sent.elapsed() < SHORTEST_LIFE { Err(WatchError::CutOff) } else { Ok(()) };
            }
            let event = WatchEvent::parse(&line).map_err(ApiError::not_json)?;
            self.deliver(event)?;
            time_slice.yield_if_over().await;
        }
    }

    fn deliver(&mut self, WatchEvent { r#type, object }: WatchEvent) -> Result<(), ApiError> {
        match r#type {
            WatchEventType::Added | WatchEventType::Modified => self.observers.upsert(&object),
            WatchEventType::Deleted => self.observers.remove(&object),
            WatchEventType::Bookmark => {}
            WatchEventType::Error => {
                let status: Status = serde_json::from_value(object.0).map_err(ApiError::not_json)?;
                return Err(status.into());
            }
        }
        if !matches!(r#type, WatchEventType::Bookmark) {
            self.last_event = Some(Instant::now());
        }
        object.resource_version().clone_into(&mut self.version);
        self.pass_milestones();
        Ok(())
    }
}
