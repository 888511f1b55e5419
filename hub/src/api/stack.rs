//! The layers in front of the API's methods: the limits on calls, and the check of tokens.

use std::time::Duration;

use shipshape_proto::v1::client_service_server::ClientServiceServer;

use super::{ClientApi, auth::Authenticated};
use crate::{
    access::OPEN_METHODS,
    limits::{Bounded, Limits},
    rotation::TellingClients,
};

/// An agent gets 30 s to answer a question.
const DEADLINE: Duration = Duration::from_secs(60);
pub const LARGEST_REQUEST: usize = 4 << 20;
pub const LARGEST_HALT: usize = 64 << 10;
/// A halt has room of its own, so that it gets through however busy the hub is.
const HALTS: Limits = Limits { at_once: 16, deadline: DEADLINE, bytes: LARGEST_HALT };
/// Anyone can begin to sign in, so those calls take no room from callers who have a credential.
const LOGINS: Limits = Limits { at_once: 32, deadline: Duration::from_secs(30), bytes: 8 << 10 };

/// The API behind its limits and its check of tokens. The HTTP API and the console call it too.
pub type Stack = Bounded<ClientServiceServer<ClientApi>>;

impl ClientApi {
    pub fn into_stack(self, calls_at_once: usize) -> Stack {
        let service = self.service.clone();
        let authority = self.authority.clone();
        // tonic has a limit too, whose message is less clear. It goes by the size that a request claims.
        let inner = ClientServiceServer::new(self).max_decoding_message_size(4 * LARGEST_REQUEST);
        let inner = TellingClients::new(service.clone(), authority, inner);
        let usual = Limits { at_once: calls_at_once, deadline: DEADLINE, bytes: LARGEST_REQUEST };
        let checked = Authenticated { service, inner };
        Bounded::new(checked.clone(), usual, &["Halt"], HALTS).with_lane(checked, OPEN_METHODS, LOGINS)
    }
}
