//! Collects containers' usage, groups it by workload, and gets it to the hub. Also measures their CPU throttling.

mod buffer;
mod hold;
mod known_pods;
mod kubelet;
mod metrics_api;
mod prometheus;
mod run;
mod series;
mod throttling;
mod warm_up;

use std::{convert::Infallible, future::pending, path::Path, sync::Arc};

pub use buffer::Unsent;
use known_pods::KnownPods;
pub use prometheus::{Past, Roster, WorkloadKind};
use rustls::pki_types::{CertificateDer, pem::PemObject};
pub use series::SeriesKey;
use shipshape_core::{
    object::{ObjectKey, Resource},
    pods::Pod,
};
use shipshape_proto::v1::Check;
pub use throttling::watch_throttling;
use tokio::sync::watch;

use crate::{
    advice_cache::AdviceCache,
    cluster::{self, Api, Cache, Owners, Watches},
    config::Config,
    error::Error,
    link::Link,
};

/// What collecting usage needs of the agent.
pub struct Context {
    pub advice: Arc<AdviceCache>,
    pub api: Api,
    pub config: Arc<Config>,
    pub owners: Arc<Owners>,
    pub unsent: Arc<Unsent>,
}

/// One container of one pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct ContainerKey {
    pod: ObjectKey,
    name: String,
}

/// How many nodes the doctor reads.
const NODES_TO_CHECK: usize = 3;

/// Fails at the start for what would otherwise fail only once this replica leads.
pub fn check(config: &Config) -> Result<(), Error> {
    if let Some(url) = &config.prometheus_url {
        prometheus::Client::new(url, &config.prometheus)?;
    }
    config.kubelet.roots()?;
    Ok(())
}

/// Whether the source answers. Of `nodes`, which are the ready ones, a few stand for all.
pub async fn check_source(config: &Config, api: &Api, nodes: &[&str]) -> Result<Check, Error> {
    match (&config.prometheus_url, own_node(config)) {
        _ if config.hub.is_none() => Ok(Check::ok("usage", "none is collected without a hub")),
        (Some(url), _) => prometheus::check(&config.prometheus, url, api).await,
        (None, Some(own)) => kubelet::check(config, api, &[own]).await,
        (None, None) => kubelet::check(config, api, &nodes[..nodes.len().min(NODES_TO_CHECK)]).await,
    }
}

/// The node that this replica reads for itself. Prometheus has every node, so it is left to the leader.
fn own_node(config: &Config) -> Option<&str> {
    config.node_name.as_deref().filter(|_| config.prometheus_url.is_none())
}

/// Collects for the whole cluster, unless each replica has a node of its own.
pub async fn collect_as_leader(context: &Context, link: &Link, pods: &Cache<Pod>) -> Result<Infallible, Error> {
    if own_node(&context.config).is_some() {
        return pending().await;
    }
    let known_pods = KnownPods::new(context, pods).await;
    match &context.config.prometheus_url {
        Some(url) => prometheus::collect(context, link, &known_pods, url).await,
        None => kubelet::collect(context, link, &known_pods).await,
    }
}

/// Collects for this replica's own node, whoever has the Lease.
pub async fn collect_on_own_node(context: &Context, link: Option<&Link>) -> Result<Infallible, Error> {
    let Some(node) = own_node(&context.config) else { return pending().await };
    let Some(link) = link else { return pending().await };
    if let Ok(None) = context.api.get(&cluster::path(&Resource::nodes(), "", node)).await {
        tracing::warn!("the cluster has no node {node}, so this replica collects nothing; check --node-name");
    }
    let watches = Watches::narrowed(context.api.clone(), &format!("spec.nodeName={node}"));
    let pods = Cache::new(&watches, &Resource::pods(), Pod::of, watch::Sender::default());
    kubelet::collect(context, link, &KnownPods::new(context, &pods).await).await
}

/// Sends what this replica sampled while it led, and then does nothing more. With a node of its own, it is still sampling.
pub async fn hand_over_as_standby(context: &Context, link: Option<&Link>) -> Infallible {
    if let Some(link) = link.filter(|_| own_node(&context.config).is_none()) {
        context.unsent.hand_over(link).await;
    }
    pending().await
}

/// Sends what has been sampled, once sampling has stopped.
pub async fn hand_over_at_shutdown(context: &Context, link: Option<&Link>) {
    let Some(link) = link else { return };
    if tokio::time::timeout(context.config.drain_timeout, context.unsent.hand_over(link)).await.is_err() {
        tracing::warn!("the hub has not taken the latest usage, so its history will have a gap");
    }
}

/// The certificates, in DER, of the PEM file that `flag` names.
fn read_certificates(flag: &'static str, path: &Path) -> Result<Vec<Vec<u8>>, Error> {
    let failed = |cause: String| Error::File { flag, path: path.into(), cause };
    let pem = std::fs::read(path).map_err(|error| failed(error.to_string()))?;
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(&pem).map(|parsed| parsed.map(|der| der.to_vec())).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| failed("it does not hold certificates in PEM".into()))
}
