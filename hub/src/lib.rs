//! The hub: it decides what is wanted and how fast, and keeps the fleet's history in PostgreSQL.
//!
//! This file only wires the parts together. Each part is given what it needs, and none of them imports this file.

mod access;
mod api;
mod config;
mod console;
mod credentials;
mod db;
mod error;
mod gateway;
mod http_server;
mod identity;
mod input;
mod limits;
mod link;
mod loops;
mod metrics;
mod monitor;
mod notices;
mod parsing;
mod pki;
mod postgres;
mod refusal;
mod rotation;
mod secrets;
mod service;
mod status;
mod tls;
mod webhook;

use std::{convert::Infallible, net::SocketAddr, panic::resume_unwind, sync::Arc, time::Duration};

pub use config::{Config, Joining};
pub use credentials::init;
pub use error::Error;
use futures::StreamExt;
pub use http_server::{CertificateError, CertificateFiles};
pub use identity::{ProviderSettings, SignOnError, SignOnSettings};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
pub use pki::CaFolder;
pub use service::{Prices, Retention};
use shipshape_proto::v1::{agent_service_server::AgentServiceServer, client_service_server::ClientServiceServer};
use shipshape_transport::{ClientConfig, HEARTBEAT, SILENT_AFTER};
use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::transport::{Server, server::Router};

use crate::{
    api::{ClientApi, Watches},
    console::Console,
    http_server::HttpCertificate,
    identity::{LONGEST_TOKEN, SignOn},
    link::{AgentApi, Link, Sessions},
    loops::Loops,
    metrics::Metrics,
    monitor::Monitor,
    notices::Notifier,
    pki::Authority,
    postgres::Embedded,
    rotation::Rotation,
    service::{AdminToken, Service},
};

/// How long calls in progress get to finish at shutdown. Kubernetes allows 30 s by default.
const DRAIN: Duration = Duration::from_secs(25);
/// This has room for an identity token that is well past its limit, so that the refusal can name that limit.
const MAX_HEADER_BYTES: u32 = 2 * LONGEST_TOKEN as u32;

/// Runs a hub until `shutdown`. Once it serves, `ready` gets the admin's configuration, if the hub has that.
pub async fn run(config: Config, shutdown: CancellationToken, ready: impl FnOnce(ClientConfig)) -> Result<(), Error> {
    shipshape_transport::crypto();
    raise_file_limit();
    let listeners = Listeners {
        grpc: Listener::bind(config.listen, "--listen").await?,
        http: Listener::bind(config.http_listen, "--http-listen").await?,
    };
    let sign_on = SignOn::open(&config.sign_on, config.max_calls)?;
    if config.database_url.is_none() || config.ca_dir.is_none() {
        std::fs::create_dir_all(&config.data_dir).map_err(Error::file("create", &config.data_dir))?;
    }
    if let Some(url) = &config.database_url {
        let service = Service::open(url.parse().map_err(Error::DatabaseUrl)?, sign_on).await?;
        return serve(&config, service, listeners, shutdown, ready).await;
    }

    let mut postgres = Embedded::start(&config.data_dir, config.postgres_bin_dir.as_deref()).await?;
    if let Some(dump) = &config.restore_dump
        && let Err(error) = postgres.restore(dump).await
    {
        postgres.stop().await;
        return Err(error);
    }
    let options = postgres.options();
    let hub = async {
        let service = Service::open(options, sign_on).await?;
        serve(&config, service, listeners, shutdown, ready).await
    };
    let result = tokio::select! {
        result = hub => result,
        never = postgres.supervise() => match never {},
    };
    postgres.stop().await;
    result
}

/// Each cluster has a connection, and the usual soft limit is 1,024 files.
fn raise_file_limit() {
    if let Ok((_, hard_limit)) = getrlimit(RLIMIT_NOFILE) {
        let _ = setrlimit(RLIMIT_NOFILE, hard_limit, hard_limit);
    }
}

struct Listener {
    socket: TcpListener,
    /// The address that was bound, which has the real port if port 0 was asked for.
    address: SocketAddr,
}

impl Listener {
    async fn bind(address: SocketAddr, flag: &'static str) -> Result<Self, Error> {
        let failed = |source| Error::Listen { address, flag, source };
        let socket = shipshape_transport::listen(address).await.map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        Ok(Self { socket, address })
    }
}

struct Listeners {
    grpc: Listener,
    http: Listener,
}

async fn serve(
    config: &Config,
    service: Service,
    Listeners { grpc, http }: Listeners,
    shutdown: CancellationToken,
    ready: impl FnOnce(ClientConfig),
) -> Result<(), Error> {
    let authority = Arc::new(Authority::open(&config.data_dir, config.ca_dir.as_deref(), config.certificate_lifetime)?);
    let rotation = Rotation::start(config, &service, &authority, grpc.address.port()).await?;
    let acceptor = tls::acceptor(&authority, grpc.address.ip(), &config.tls_names)?;
    let incoming = shipshape_transport::accept_tls(grpc.socket, acceptor).map(Ok::<_, Infallible>).boxed();
    let http_certificate = config.http_tls.as_ref().map(HttpCertificate::open).transpose()?;
    let http_acceptor = http_certificate.clone().map(http_server::acceptor).transpose()?;
    let admin = prepare_database(config, &service, &authority, grpc.address).await?;

    let parts = Parts::wire(config, service, authority, rotation.clone(), http.address, http_certificate, &shutdown);
    let grpc_router = grpc_router(parts.agents, parts.clients).await?;
    let serve_grpc = grpc_router.serve_with_incoming_shutdown(incoming, shutdown.clone().cancelled_owned());
    // A new connection may bring a halt, so its handshake must not wait while one of the loops computes.
    let serve_grpc = AbortOnDropHandle::new(tokio::spawn(serve_grpc));
    let serve_http = http_server::serve(http.socket, http_acceptor, parts.http);

    tracing::info!(grpc = %grpc.address, http = %http.address, "the hub is serving");
    if let Some(admin) = admin {
        ready(admin);
    }
    let drain_overdue = async {
        shutdown.cancelled().await;
        tokio::time::sleep(DRAIN).await;
    };
    let result = tokio::select! {
        ended = serve_grpc => Ok(ended.unwrap_or_else(|failure| resume_unwind(failure.into_panic()))?),
        result = serve_http => result.map_err(Error::Http),
        never = parts.loops.run() => match never {},
        never = rotation.run() => match never {},
        never = parts.loops.service.sign_on().keep_current() => match never {},
        () = drain_overdue => Ok(()),
    };
    rotation.leave().await;
    parts.loops.service.catch_up_audit().await;
    result
}

/// Makes the writes that come before the first call. Returns the admin's configuration, if the hub keeps that.
async fn prepare_database(
    config: &Config,
    service: &Service,
    authority: &Authority,
    grpc_address: SocketAddr,
) -> Result<Option<ClientConfig>, Error> {
    service.withdraw_teams_guardrail_policies().await?;
    if let Some(hash) = config.admin_token_hash {
        service.add_admin_token(&hash, AdminToken::Configured).await?;
        return Ok(None);
    }
    credentials::ensure_admin(service, authority, &config.data_dir, grpc_address).await.map(Some)
}

/// Everything that a hub runs.
struct Parts {
    agents: link::Stack,
    clients: api::Stack,
    http: axum::Router,
    loops: Loops,
}

impl Parts {
    fn wire(
        config: &Config,
        service: Service,
        authority: Arc<Authority>,
        rotation: Arc<Rotation>,
        http_address: SocketAddr,
        http_certificate: Option<Arc<HttpCertificate>>,
        shutdown: &CancellationToken,
    ) -> Self {
        let scheme = if config.http_tls.is_some() { "https" } else { "http" };
        let default_console_url = || format!("{scheme}://{}", credentials::reachable(http_address));
        let console_url = config.console_url.clone().unwrap_or_else(default_console_url);
        let metrics = Arc::new(Metrics::new(config.prices.clone()));
        let sessions = Arc::new(Sessions::new());
        let watches = Watches::new(service.clone(), shutdown.clone());
        let notifier = Notifier { service: service.clone(), console_url: console_url.clone() };

        let link =
            Link::new(service.clone(), sessions.clone(), metrics.clone(), config.retention.usage, shutdown.clone());
        let agents = AgentApi { link: Arc::new(link), authority: authority.clone() }.into_stack();
        let client_api = ClientApi {
            service: service.clone(),
            authority: authority.clone(),
            rotation,
            http_certificate: http_certificate.clone(),
            watches: watches.clone(),
            notifier: notifier.clone(),
            prices: config.prices.clone(),
            joining: config.joining.clone(),
            console_url: console_url.clone(),
        };
        let clients = client_api.into_stack(config.max_calls);
        let console = Console::new(service.clone(), clients.clone(), &console_url);
        let monitor = Monitor {
            service: service.clone(),
            authority,
            http_certificate,
            metrics: metrics.clone(),
            sessions: sessions.clone(),
            watches,
            shutdown: shutdown.clone(),
        };
        let http = monitor::router(monitor).merge(gateway::router(clients.clone())).merge(console::router(console));
        let loops =
            Loops { service, sessions, notifier, metrics, retention: config.retention, prices: config.prices.clone() };
        Self { agents, clients, http, loops }
    }
}

/// Puts the two gRPC services on one port, with health checks and reflection.
async fn grpc_router(agents: link::Stack, clients: api::Stack) -> Result<Router, Error> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<AgentServiceServer<AgentApi>>().await;
    health.set_serving::<ClientServiceServer<ClientApi>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(shipshape_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Server::builder()
        .http2_max_header_list_size(MAX_HEADER_BYTES)
        .http2_keepalive_interval(Some(2 * HEARTBEAT))
        .http2_keepalive_timeout(Some(SILENT_AFTER - 2 * HEARTBEAT))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(agents)
        .add_service(clients))
}
