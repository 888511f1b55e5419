//! How hubs, agents and clients reach and recognise each other: TLS, proxies, join tokens and trace context.

mod accept;
mod client_config;
mod crypto;
mod dial;
mod errors;
mod first_contact;
mod following;
mod heartbeat;
mod join_token;
mod newest_first;
mod proxy;
pub mod trace;
mod verifier;

pub use accept::{TlsListener, accept_tls, listen};
pub use client_config::ClientConfig;
pub use crypto::{crypto, fingerprint, fingerprints, sha256, to_pem};
pub use dial::{CaPin, DialError, HUB_TLS_NAME, endpoint, follower_hint, verify_hub};
pub use errors::error_chain;
pub use first_contact::{FirstContactError, PresentedCa, presented_cas};
pub use following::{ConnectError, FollowingChannel, NEWER_CA_HEADER, STORED_CA_HEADER, StoredCa};
pub use heartbeat::{HEARTBEAT, SILENT_AFTER};
pub use join_token::{BadJoinToken, JoinToken};
pub use proxy::{connect, connect_lazily};

/// The size of the largest message between hub and agent. It holds the JSON of the largest object that etcd takes.
pub const LARGEST_MESSAGE: usize = 16 << 20;

/// What an agent gives as `Hello.protocol_version`. An addition to the protocol leaves it as it is.
pub const PROTOCOL_VERSION: u32 = 1;
