//! A gRPC client of a hub, for calls that are timed and so must not include the start of a process.

use std::sync::LazyLock;

use anyhow::Result;
use serde_json::Value;
use shipshape_lab::Hub;
use shipshape_proto::v1::{ApplyRequest, client_service_client::ClientServiceClient};
use shipshape_transport::{ClientConfig, endpoint, fingerprint};
use tokio::runtime::{Builder, Runtime};
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

use super::wait::RUNTIME;

/// Runs the clients' connections. An operator's call must not queue behind the tasks of the simulated agents.
static CONNECTIONS: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a process can start a thread")
});

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

pub type Client = ClientServiceClient<InterceptedService<Channel, Bearer>>;

/// Connects as the hub's admin.
pub fn connect(hub: &Hub) -> Result<Client> {
    let config = ClientConfig::read(&hub.admin_config())?;
    let channel = CONNECTIONS.block_on(async {
        let endpoint = endpoint(&config.server, fingerprint(&config.ca).unwrap_or_default(), None)?;
        anyhow::Ok(shipshape_transport::connect(endpoint).await?)
    })?;
    let bearer = Bearer(format!("Bearer {}", config.token).parse()?);
    Ok(ClientServiceClient::with_interceptor(channel, bearer))
}

pub fn apply(client: &mut Client, documents: &[Value]) -> Result<()> {
    let request =
        ApplyRequest { documents: documents.iter().map(Value::to_string).collect(), ..ApplyRequest::default() };
    RUNTIME.block_on(client.apply(request))?;
    Ok(())
}
