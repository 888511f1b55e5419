//! Checks what an agent presents to say who it is.

use std::sync::Arc;

use tonic::{Request, Status};

use crate::pki::{AgentKey, Authority, Peer};

/// The certificate that a call came with. It alone says which cluster is calling, and nothing inside a message can speak
/// for another.
#[derive(Clone)]
pub struct Credential {
    pub peer: Arc<Peer>,
    pub authority: Arc<Authority>,
    /// The number of the CA that signed it.
    issuer: usize,
}

impl Credential {
    /// The certificate may be from a retired CA. Anyone may have that CA's key, so the certificate then shows only which
    /// key the caller has, and counts only if its cluster is already bound to that key.
    pub fn from_any_ca<T>(request: &Request<T>, authority: &Arc<Authority>) -> Result<Self, Status> {
        let missing = || Status::unauthenticated("this call needs an agent's certificate");
        let chain = request.peer_certs().ok_or_else(missing)?;
        let certificate = chain.first().ok_or_else(missing)?;
        let peer = Peer::read(certificate).ok_or_else(missing)?;
        if peer.time_left().is_zero() {
            return Err(expired());
        }
        let issuer = authority.trust().issuer_of_unexpired(certificate);
        let issuer = issuer.map_err(|error| Status::unauthenticated(error.to_string()))?;
        Ok(Self { peer: Arc::new(peer), authority: authority.clone(), issuer })
    }

    pub fn from_trusted_ca<T>(request: &Request<T>, authority: &Arc<Authority>) -> Result<Self, Status> {
        let credential = Self::from_any_ca(request, authority)?;
        if credential.is_retired() { Err(retired()) } else { Ok(credential) }
    }

    pub fn is_retired(&self) -> bool {
        self.authority.trust().is_retired(self.issuer)
    }

    /// Waits until the certificate expires or its CA is retired, and says which. TLS checks only a new connection.
    pub async fn lapsed(self) -> Status {
        let mut trust = self.authority.watch();
        let is_retired = async { trust.wait_for(|trust| trust.is_retired(self.issuer)).await.map(drop) };
        tokio::select! {
            () = tokio::time::sleep(self.peer.time_left()) => expired(),
            _ = is_retired => retired(),
        }
    }
}

fn expired() -> Status {
    Status::unauthenticated("the agent's certificate has expired")
}

pub fn retired() -> Status {
    Status::unauthenticated("the agent's certificate is from a retired CA, and must be renewed")
}

pub fn agent_key(csr_pem: &str) -> Result<AgentKey, Status> {
    AgentKey::from_csr(csr_pem).map_err(|error| Status::invalid_argument(format!("csr_pem: {error}")))
}

pub fn check_cluster_uid(uid: &str) -> Result<(), Status> {
    let is_plain = (1..=128).contains(&uid.len()) && uid.chars().all(|c| c.is_ascii_graphic());
    if !is_plain {
        return Err(Status::invalid_argument("cluster_uid must be the UID of the kube-system namespace"));
    }
    Ok(())
}
