//! The agent's dealings with its API server, apart from acting on users' objects.
//!
//! - [`Api`] makes single calls and lists, and discovery says which kinds there are.
//! - [`Watches`] shares one watch of each kind among its [`Observer`]s, and [`Inputs`] proves that watches are current.
//! - [`EveryKind`] watches all the kinds that the agent may list.
//! - [`Lease`] elects the leader, and a [`StateSecret`] holds what must outlive a pod.

mod api;
mod api_error;
mod cache;
mod client;
mod credentials;
mod cursor;
mod discovery;
mod events;
mod every_kind;
mod follower;
mod health;
mod indexed_cache;
mod install;
mod lease;
mod list;
mod list_parser;
mod metadata;
mod objects;
mod observers;
mod owners;
mod paths;
mod recent;
mod rights;
mod state_secret;
#[cfg(test)]
pub mod testing;
mod watch;
mod watch_stream;
pub mod webhooks;

pub use api::Api;
pub use api_error::{ApiError, Denier};
pub use cache::{Cache, Contents, Index, NotReady};
pub use client::kube_config;
pub use cursor::{Cursor, drain_slice};
pub use discovery::{
    DiscoveryError, Served, catalogue, describe_unknown, discover, has_status_subresource, minor_version,
};
pub use events::{Event, EventType};
pub use every_kind::{BlindSpot, Blindness, EveryKind, KindsObserver, SightError};
pub use health::{Inputs, WatchFailed};
pub use indexed_cache::IndexedCache;
pub use install::{contains, install};
pub use lease::Lease;
pub use list::{Detail, TimeSlice};
pub use objects::Objects;
pub use observers::{Observer, WatchFailure};
pub use owners::Owners;
pub use paths::path;
pub use recent::Recent;
pub use state_secret::StateSecret;
pub use watch::{Subscription, Watches};
