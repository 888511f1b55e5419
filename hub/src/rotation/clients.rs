//! The tower layer that notes which CA each client has stored, and gives a client the newer one with any answer.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::future::BoxFuture;
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use shipshape_transport::{NEWER_CA_HEADER, STORED_CA_HEADER};
use tokio::time::Instant;
use tonic::{
    body::Body,
    transport::server::{TcpConnectInfo, TlsConnectInfo},
};

use crate::{access::Caller, pki::Authority, service::Service};

/// Outside a rotation, a client whose CA has not changed is written down this often.
const NOTE_EVERY: Duration = Duration::from_secs(60);
/// An answer waits no longer than this for the note.
const NOTE_WITHIN: Duration = Duration::from_millis(500);
const MOST_REMEMBERED: usize = 10_000;
/// These methods read the notes, and must find their own caller's.
const READERS_OF_NOTES: [&str; 3] = ["GetCaStatus", "RetireCa", "RotateCa"];

/// It goes inside the layer that authenticates, so that a request has its [`Caller`].
#[derive(Clone)]
pub struct TellingClients<S> {
    clients: Arc<Clients>,
    inner: S,
}

struct Clients {
    service: Service,
    authority: Arc<Authority>,
    /// What this replica last wrote down, by the caller's name.
    noted: Mutex<HashMap<String, Note>>,
}

#[derive(Clone, Copy)]
struct Note {
    pinned: Option<[u8; 32]>,
    connection: Option<SocketAddr>,
    /// The CA under which a client that names none was served on that connection.
    served: [u8; 32],
    at: Instant,
}

impl<S> TellingClients<S> {
    pub fn new(service: Service, authority: Arc<Authority>, inner: S) -> Self {
        Self { clients: Arc::new(Clients { service, authority, noted: Mutex::default() }), inner }
    }
}

impl Clients {
    /// A client that names no CA is served under the oldest one that is not retired, so it must trust that one.
    async fn note(&self, name: String, pinned: Option<[u8; 32]>, connection: Option<SocketAddr>) {
        let trust = self.authority.trust();
        let last = self.noted.lock().get(&name).copied();
        // A connection from before a retirement does not show that the client could make a new one.
        let on_same_connection = last.filter(|note| note.connection == connection);
        let served = on_same_connection.map_or(trust.oldest_trusted().fingerprint, |note| note.served);
        let is_fresh = |note: Note| note.pinned == pinned && note.served == served && note.at.elapsed() < NOTE_EVERY;
        // While there is a CA to move to, another replica may have written something else since.
        let has_moved = !trust.is_moving() && pinned.unwrap_or(served) == trust.active().fingerprint;
        if has_moved && last.is_some_and(is_fresh) {
            return;
        }
        let write = async {
            match pinned {
                Some(pinned) => self.service.note_client_ca(&name, &pinned).await,
                None => self.service.note_served_ca(&name, &served).await,
            }
        };
        let written = tokio::time::timeout(NOTE_WITHIN, write).await;
        if let Ok(Ok(())) = written {
            let mut noted = self.noted.lock();
            if noted.len() >= MOST_REMEMBERED {
                noted.clear();
            }
            noted.insert(name, Note { pinned, connection, served, at: Instant::now() });
        }
    }
}

/// The fingerprints that the client sent, with the one that it pins first. A header that cannot be read counts as absent.
fn stored_cas(headers: &HeaderMap) -> Option<Vec<[u8; 32]>> {
    let text = headers.get(STORED_CA_HEADER)?.to_str().ok()?;
    text.split(',').map(|digits| hex::FromHex::from_hex(digits.trim()).ok()).collect()
}

impl<S> tower::Service<http::Request<Body>> for TellingClients<S>
where
    S: tower::Service<http::Request<Body>, Response = http::Response<Body>, Error: Send, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    /// Each call readies its own clone of the inner service.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let Self { clients, inner } = self.clone();
        // The HTTP API and the console do not depend on the CA.
        let grpc_port = request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>();
        let connection = grpc_port.and_then(|info| info.get_ref().remote_addr());
        let name =
            request.extensions().get::<Caller>().filter(|_| grpc_port.is_some()).map(|caller| caller.name.clone());
        let stored = stored_cas(request.headers()).unwrap_or_default();
        let method = request.uri().path().rsplit('/').next().unwrap_or_default();
        let reads_notes = READERS_OF_NOTES.contains(&method);
        Box::pin(async move {
            let note = async {
                if let Some(name) = name {
                    clients.note(name, stored.first().copied(), connection).await;
                }
            };
            let call = tower::ServiceExt::oneshot(inner, request);
            let mut response = if reads_notes {
                note.await;
                call.await?
            } else {
                // The call may be a halt, so it does not wait for the note.
                let (response, ()) = futures::future::join(call, note).await;
                response?
            };
            if let Some(bundle) = clients.authority.trust().newer_bundle(&stored)
                && let Ok(value) = HeaderValue::try_from(STANDARD.encode(bundle))
            {
                response.headers_mut().insert(NEWER_CA_HEADER, value);
            }
            Ok(response)
        })
    }
}
