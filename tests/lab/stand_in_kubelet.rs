//! Serves stand-in nodes' /metrics/resource, with a certificate that they have signed themselves.

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::Result;
use jiff::Timestamp;
use rustls::ServerConfig;
use serde_json::{Value, json};

use crate::{
    Cluster,
    small_server::{serve_with_keep_alive, tls_config},
};

/// What the container `app` of a pod in `default` uses.
pub struct ContainerReading {
    pub pod: String,
    /// This must be the same in each reading, because the pod's CPU counter is worked out from it.
    pub millicores: u32,
    pub memory_bytes: u64,
}

impl ContainerReading {
    fn lines(&self, now: i64) -> String {
        let Self { pod, millicores, memory_bytes } = self;
        let labels = format!(r#"{{container="app",namespace="default",pod="{pod}"}}"#);
        let seconds = now as f64 * f64::from(*millicores) / 1000.0;
        let cpu = format!("container_cpu_usage_seconds_total{labels} {seconds} {now}000");
        format!("{cpu}\ncontainer_memory_working_set_bytes{labels} {memory_bytes} {now}000\n")
    }
}

/// Any number of kubelets that share one certificate.
pub struct StandInKubelets {
    pub ca_file: PathBuf,
    tls: Arc<ServerConfig>,
}

impl StandInKubelets {
    /// `name` tells their certificate's file from those of the cluster's other kubelets.
    pub fn new(cluster: &Cluster, name: &str) -> Result<Self> {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        let ca_file = cluster.path().join(format!("kubelet-{name}.crt"));
        fs::write(&ca_file, identity.cert.pem())?;
        Ok(Self { ca_file, tls: tls_config(identity)? })
    }

    /// The flags with which an agent reads these kubelets.
    pub fn agent_flags(&self) -> String {
        format!("--kubelet-access direct --kubelet-ca-file {}", self.ca_file.display())
    }

    /// Starts a kubelet that calls `read` for each request, with the request's path. Returns the fields of a Node's
    /// status that lead to it.
    pub fn start(&self, read: impl Fn(&str) -> Vec<ContainerReading> + Send + Sync + 'static) -> Result<Value> {
        let port = serve_with_keep_alive(self.tls.clone(), move |request| {
            let now = Timestamp::now().as_second();
            Ok((200, read(request.path()).iter().map(|reading| reading.lines(now)).collect()))
        })?;
        Ok(json!({
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        }))
    }
}

pub struct StandInKubelet {
    pub ca_file: PathBuf,
    requests: Arc<AtomicUsize>,
}

impl StandInKubelet {
    /// Adds the node. Its kubelet says that the container `app` of `pod` uses so many millicores.
    pub fn start(cluster: &Cluster, node: &str, pod: &str, millicores: u32) -> Result<Self> {
        let kubelets = StandInKubelets::new(cluster, node)?;
        let requests = Arc::<AtomicUsize>::default();
        let count = requests.clone();
        let pod = pod.to_owned();
        let status = kubelets.start(move |_| {
            count.fetch_add(1, Ordering::Relaxed);
            vec![ContainerReading { pod: pod.clone(), millicores, memory_bytes: 1 << 20 }]
        })?;
        cluster.add_stand_in_node(node, 4)?;
        cluster.patch(&format!("/api/v1/nodes/{node}/status"), &json!({"status": status}))?;
        Ok(Self { ca_file: kubelets.ca_file, requests })
    }

    /// How many requests, each with its sender's credentials, have got past the handshake.
    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }
}
