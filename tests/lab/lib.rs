//! Real Kubernetes control planes, nodes, Prometheus and the built `shipshape`, as processes on this machine.

pub mod argo_cd;
mod audit;
pub mod broker;
mod browser;
mod cluster;
pub mod clutter;
mod control_plane;
mod database;
mod doorman;
mod gate;
pub mod jvm;
mod managed;
pub mod manual;
mod metrics_api;
pub mod node;
mod process;
mod product;
mod prometheus;
mod provider;
mod receiver;
mod relay;
pub mod release;
mod request_head;
pub mod reuse;
pub mod samples;
mod signature;
mod small_server;
mod stand_in;
mod stand_in_kubelet;
pub mod tools;
mod victoria;
mod wait;

pub use audit::Call;
pub use browser::Browser;
pub use cluster::Cluster;
pub use database::{Database, NetworkDatabase, postmaster};
pub use doorman::{Doorman, Visit};
pub use gate::Gate;
pub use managed::{ManagedPrometheus, Platform};
pub use metrics_api::MetricsApi;
pub use process::{Process, free_port, output};
pub use product::{Agent, Hub, shipshape};
pub use prometheus::{Prometheus, Usage};
pub use provider::{CodeHost, Provider};
pub use receiver::{Post, Receiver};
pub use relay::{Link, Relay};
pub use signature::SignedRequest;
pub use stand_in::Health;
pub use stand_in_kubelet::{ContainerReading, StandInKubelet, StandInKubelets};
pub use wait::{eventually, interrupt, is_interrupted, until};

/// A temporary folder that only its owner may enter. Its path is short, because sockets go in it.
fn scratch() -> anyhow::Result<tempfile::TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    Ok(tempfile::Builder::new().prefix("lab-").permissions(private).tempdir()?)
}

/// An HTTP client for the lab's own servers, which ignores any proxy settings.
pub fn http_client() -> reqwest::blocking::ClientBuilder {
    shipshape_transport::crypto();
    reqwest::blocking::Client::builder().no_proxy().tls_certs_only([])
}

/// The body of a successful GET.
pub fn http_get(url: &str) -> anyhow::Result<String> {
    Ok(http_client().build()?.get(url).send()?.error_for_status()?.text()?)
}
