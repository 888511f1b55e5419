//! The hub's certificate authorities. They live in a folder, never in the database.
//!
//! The folder says which CAs there are. The replicas agree through the database on which of them signs, and
//! [`crate::rotation`] passes that on to this module.

mod ca;
mod fitness;
mod folder;
mod key;
mod peer;
#[cfg(test)]
mod tests;
mod trust;

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rustls::sign::CertifiedKey;
use shipshape_transport::error_chain;
use tokio::sync::watch;

use self::{
    ca::{Ca, CaFiles},
    folder::Lineage,
};
pub use self::{
    folder::{CaFolder, file_name},
    peer::{AgentKey, Peer},
    trust::Trust,
};
use crate::error::Error;

pub struct Authority {
    pub folder: CaFolder,
    pub leaf_lifetime: Duration,
    /// When the newest server certificate expires, in Unix seconds.
    pub server_expires: AtomicI64,
    trust: watch::Sender<Arc<Trust>>,
    /// The folder's files when they were last put to use. The lock also makes changes to `trust` take turns.
    last_read: Mutex<Vec<CaFiles>>,
}

/// A server certificate for each sort of caller.
pub struct ServerCertificates {
    /// For agents and `shipshape`, which follow a rotation by themselves. The active CA signs it.
    pub for_followers: Arc<CertifiedKey>,
    /// For other gRPC clients, which may know only an old CA. The oldest CA that is not retired signs it. They cannot be
    /// given a cross-signed chain, because a CA's path length of 0 forbids one to most TLS libraries.
    pub for_others: Arc<CertifiedKey>,
}

/// An agent's new certificate, and the CA that the agent is to pin from then on.
pub struct AgentCertificate {
    pub pem: String,
    pub ca_fingerprint: [u8; 32],
}

impl Authority {
    /// Reads the CAs in `chosen`. Without that, it reads those in `data_dir`, where it first makes one if there is none.
    /// The oldest CA that is not retired signs, until [`Self::advance`] says otherwise.
    pub fn open(data_dir: &Path, chosen: Option<&Path>, leaf_lifetime: Duration) -> Result<Self, Error> {
        let folder = CaFolder::new(chosen.map_or_else(|| data_dir.join("ca"), Path::to_owned));
        if chosen.is_none() && !folder.path().exists() {
            folder.create(data_dir)?;
        }
        let files = folder.read()?;
        let Lineage { cas, fault } = folder.parse(files.clone())?;
        let oldest_trusted = first_after_markers(&cas);
        let trouble = fault.map(|fault| error_chain(&fault));
        let trust = Trust { cas, active: oldest_trusted, oldest_trusted, trouble, is_left_behind: false };
        Ok(Self {
            folder,
            leaf_lifetime,
            server_expires: AtomicI64::default(),
            trust: watch::Sender::new(Arc::new(trust)),
            last_read: Mutex::new(files),
        })
    }

    pub fn trust(&self) -> Arc<Trust> {
        self.trust.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Trust>> {
        self.trust.subscribe()
    }

    /// The fingerprint of the CA that signs, which a new join token pins.
    pub fn fingerprint(&self) -> [u8; 32] {
        self.trust().active().fingerprint
    }

    /// Reads the folder again. If it no longer has the CA that signs, the replica goes on with what it has in memory.
    pub fn reload(&self) {
        let mut last_read = self.last_read.lock();
        let old = self.trust();
        let files = self.read_and_mend(&old);
        if files.as_ref().is_ok_and(|files| *files == *last_read) {
            return;
        }
        last_read.clear();
        let reloaded = files.and_then(|files| Ok((self.with_files(&old, files.clone())?, files)));
        let new = match reloaded {
            Ok((new, files)) => {
                *last_read = files;
                new
            }
            Err(error) => {
                let trouble = Some(error_chain(&error));
                if trouble == old.trouble {
                    return;
                }
                Trust { trouble, ..Trust::clone(&old) }
            }
        };
        if let Some(trouble) = new.trouble.as_ref().filter(|_| new.trouble != old.trouble) {
            tracing::error!(trouble, "the CA folder needs mending");
        }
        self.trust.send_replace(Arc::new(new));
    }

    /// A folder from an older backup lacks the newer CAs, and this process may have the last copy of their keys.
    fn read_and_mend(&self, trust: &Trust) -> Result<Vec<CaFiles>, Error> {
        let files = self.folder.read()?;
        let is_ours = files.iter().zip(&trust.cas).all(|(read, ca)| read.certificate == ca.files.certificate);
        if !is_ours || !self.folder.is_writable() {
            return Ok(files);
        }
        for lost in trust.cas[..trust.active].iter().skip(files.len()) {
            self.folder.write(lost.number, &lost.files)?;
            tracing::warn!(number = lost.number, "the CA folder had lost a CA, which has been written back");
        }
        self.folder.mark_retired(trust.oldest_trusted)?;
        self.folder.read()
    }

    fn with_files(&self, old: &Trust, files: Vec<CaFiles>) -> Result<Trust, Error> {
        let Lineage { cas, fault } = self.folder.parse(files)?;
        for in_use in &old.cas[..old.active] {
            if cas.get(in_use.number - 1).is_none_or(|ca| ca.fingerprint != in_use.fingerprint) {
                return Err(fault.unwrap_or_else(|| self.folder.lacks(in_use.number, &in_use.fingerprint)));
            }
        }
        let oldest_trusted = old.oldest_trusted.max(first_after_markers(&cas));
        Ok(Trust {
            cas,
            active: old.active.max(oldest_trusted),
            oldest_trusted,
            trouble: fault.map(|fault| error_chain(&fault)),
            is_left_behind: old.is_left_behind,
        })
    }

    /// Moves on to where the replicas have agreed to be, and never back. If this replica lacks that CA, it is left behind.
    pub fn advance(&self, active: usize, active_fingerprint: &[u8], oldest_trusted: usize) {
        let _turn = self.last_read.lock();
        let old = self.trust();
        let mut new = Trust::clone(&old);
        new.is_left_behind = old.number_of(active_fingerprint) != Some(active);
        if !new.is_left_behind {
            new.active = old.active.max(active);
            new.oldest_trusted = old.oldest_trusted.max(oldest_trusted).min(new.active);
        }
        let position = |trust: &Trust| (trust.active, trust.oldest_trusted, trust.is_left_behind);
        if position(&new) != position(&old) {
            self.trust.send_replace(Arc::new(new));
        }
    }

    /// Certifies new keys, which are never stored. The CA's certificate follows each, for peers that know only the
    /// fingerprint.
    pub fn certify_server(&self, trust: &Trust, names: &[String]) -> Result<ServerCertificates, Error> {
        let certify = |ca: &Ca, mut chain: Vec<_>| -> Result<_, Error> {
            let key = key::new_key()?;
            let certificate = ca.certify_server(names, &key, self.leaf_lifetime)?;
            let expires = Peer::read(certificate.der()).map_or(0, |issued| issued.expires.unix_timestamp());
            self.server_expires.store(expires, Ordering::Relaxed);
            chain.insert(0, certificate.into());
            Ok(Arc::new(CertifiedKey::from_der(chain, key.into(), &shipshape_transport::crypto())?))
        };
        let oldest = trust.oldest_trusted();
        Ok(ServerCertificates {
            for_followers: certify(trust.active(), trust.chain_from_every_ca())?,
            for_others: certify(oldest, vec![oldest.certificate.clone()])?,
        })
    }

    pub fn certify_agent(&self, cluster: &str, key: &AgentKey) -> Result<AgentCertificate, rcgen::Error> {
        let trust = self.trust();
        let ca = trust.active();
        let pem = ca.certify_agent(cluster, &key.0, self.leaf_lifetime)?.pem();
        Ok(AgentCertificate { pem, ca_fingerprint: ca.fingerprint })
    }
}

/// The number of the CA after the last one that the folder marks as retired.
fn first_after_markers(cas: &[Arc<Ca>]) -> usize {
    cas.iter().rfind(|ca| ca.files.is_retired).map_or(1, |retired| retired.number + 1)
}
